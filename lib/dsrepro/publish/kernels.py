"""Kernels of this very Python, and running work in several at once."""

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
# Looking for garbage is a fifth of a kernel's imports, and nearly all of its exit.
_FIRST = "__import__('gc').set_threshold(50_000); __import__('atexit').register(__import__('gc').freeze)"


@dataclass
class Kernel:
    """One that will be started. Another thread can stop it."""

    name: str = "notebook"
    share: int | None = None
    """Its part in the machine lock, if it runs beside another."""
    variables: dict[str, str] = field(default_factory=dict)
    stopped: bool = False
    _pid: int | None = None

    def stop(self) -> None:
        self.stopped = True
        if self._pid:
            signal_group(self._pid)

    def manager(self) -> type[AsyncKernelManager]:
        kernel, shares = self, [] if self.share is None else [self.share]
        variables = self.variables | {HEADLESS: self.name}
        if shares:
            variables |= machine_lock.handed_on(*shares)
        if shares and link.IS_POSSIBLE:
            variables[link.SHARED] = link.address()
        # A TCP port that is picked for the kernel could be taken by another notebook's ranks meanwhile.
        sockets = (
            {"transport": "ipc", "ip": f"@dsrepro-{uuid.uuid4().hex}"} if sys.platform == "linux" else {}
        )

        class Manager(AsyncKernelManager):
            def __init__(self, **settings: Any) -> None:
                # An installed kernel spec may be called python3 and belong to another Python.
                super().__init__(**settings, **sockets, kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))

            async def start_kernel(self, **settings: Any) -> None:  # type: ignore[override]
                arguments = [*settings.pop("extra_arguments", []), "--log-level=ERROR", "-c", _FIRST]
                await super().start_kernel(
                    **settings,
                    extra_arguments=arguments,
                    env=os.environ | variables,
                    pass_fds=shares,
                    preexec_fn=end_with_parent,
                )
                kernel._pid = getattr(self.provisioner, "pid", None)
                if kernel.stopped:
                    kernel.stop()

            async def shutdown_kernel(self, now: bool = False, restart: bool = False) -> None:  # type: ignore[override]
                """Jupyter would interrupt it first, of which one that is still finishing a cell complains."""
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
                future.result()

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
