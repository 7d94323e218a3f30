"""How does each notebook get a kernel of this very Python, and how do several run at once?

papermill starts the kernel itself, from a manager class that it is given. `Kernel.manager` makes that class,
and keeps the process id so that another thread can stop the kernel. `in_kernels` runs one piece of work for
each notebook, each in a thread of its own.
"""

import os
import signal
import sys
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, TypeVar

from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager

from dsrepro.launch.machine import machine_lock
from dsrepro.launch.runner import HEADLESS
from dsrepro.launch.warm import link
from dsrepro.worker.lifetime import end_with_parent, signal_group

Outcome = TypeVar("Outcome")
# A kernel runs this first. Garbage collection takes a fifth of its imports' time, and nearly all its exit's.
_START_UP_CODE = (
    "__import__('gc').set_threshold(50_000); __import__('atexit').register(__import__('gc').freeze)"
)


@dataclass
class Kernel:
    """A kernel that papermill will start. Another thread can stop it, even before it has started."""

    name: str = "notebook"
    share: int | None = None
    """The file descriptor of its share of the machine lock, if it runs beside another."""
    variables: dict[str, str] = field(default_factory=dict)
    """These are added to its environment."""
    stopped: bool = False
    _pid: int | None = None

    def stop(self) -> None:
        self.stopped = True
        if self._pid:
            signal_group(self._pid)

    def manager(self) -> type[AsyncKernelManager]:
        """Returns a class to give papermill as its `kernel_manager_class`."""
        kernel = self
        variables = self.variables | {HEADLESS: self.name}
        inherited_fds = []
        if self.share is not None:
            inherited_fds.append(self.share)
            variables |= machine_lock.share_variables(self.share)
            # Notebooks that run side by side fork their Pythons from one tree of warm servers.
            if link.IS_POSSIBLE:
                variables[link.SHARED] = link.address()
        # A TCP port that is picked for the kernel could be taken by another notebook's ranks meanwhile.
        sockets = {}
        if sys.platform == "linux":
            sockets = {"transport": "ipc", "ip": f"@dsrepro-{uuid.uuid4().hex}"}

        class Manager(AsyncKernelManager):
            def __init__(self, **settings: Any) -> None:
                # An installed kernel spec may be called python3 and belong to another Python.
                super().__init__(**settings, **sockets, kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))

            async def start_kernel(self, **settings: Any) -> None:  # type: ignore[override]
                arguments = [*settings.pop("extra_arguments", []), "--log-level=ERROR", "-c", _START_UP_CODE]
                await super().start_kernel(
                    **settings,
                    extra_arguments=arguments,
                    env=os.environ | variables,
                    pass_fds=inherited_fds,
                    preexec_fn=end_with_parent,
                )
                kernel._pid = getattr(self.provisioner, "pid", None)
                if kernel.stopped:  # It was stopped while it had no process yet.
                    kernel.stop()

            async def shutdown_kernel(self, now: bool = False, restart: bool = False) -> None:  # type: ignore[override]
                """Leaves out Jupyter's interrupt, of which a kernel that is finishing a cell complains."""
                self.shutting_down = True
                if now:
                    await self.signal_kernel(signal.SIGKILL)
                else:
                    await self.request_shutdown()
                await self.finish_shutdown(pollinterval=0.02)
                await self.cleanup_resources()

            async def cleanup_resources(self, restart: bool = False) -> None:  # type: ignore[override]
                kernel._pid = None
                await super().cleanup_resources(restart)

        return Manager


def in_kernels(names: Iterable[str], work: Callable[[Kernel], Outcome], at_once: int) -> list[Outcome]:
    """Calls `work` with a kernel for each name. An error or an interruption stops all of them."""
    futures: dict[Future[Outcome], Kernel] = {}
    running: set[Future[Outcome]] = set()

    def work_and_release(kernel: Kernel, held: ExitStack) -> Outcome:
        with held:
            return work(kernel)

    def wait_until_fewer_than(count: int) -> None:
        while len(running) >= count:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                running.remove(future)
                future.result()  # This raises the work's error, if it had one.

    with ThreadPoolExecutor(at_once) as pool:
        try:
            for name in names:
                wait_until_fewer_than(at_once)
                held = ExitStack()
                kernel = Kernel(name)
                if at_once > 1:
                    kernel.share = held.enter_context(machine_lock.share(quietly=bool(running)))
                future = pool.submit(work_and_release, kernel, held)
                futures[future] = kernel
                running.add(future)
            wait_until_fewer_than(1)
        finally:
            for future in running:
                futures[future].stop()
    return [future.result() for future in futures]
