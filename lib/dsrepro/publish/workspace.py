"""Where a report is put together, and how it replaces the one before."""

import shutil
import socket
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from dsrepro.system import digests
from dsrepro.system.errors import BadInput, writing_to
from dsrepro.system.files import locked


@contextmanager
def workspace_in(out: Path) -> Iterator[Path]:
    """A hidden folder beside the reports. Those of processes that were killed are removed."""
    # On a shared file system, a lock on a folder may not be seen from another machine.
    prefix = f".unfinished-{digests.of_value(socket.gethostname())[:8]}-"
    with ExitStack() as stack:
        try:
            with writing_to(out):
                out.mkdir(parents=True, exist_ok=True)
                with locked(out):
                    for other in out.glob(f"{prefix}*"):
                        with suppress(OSError), locked(other, wait=False) as held:
                            if held:
                                shutil.rmtree(other)
                    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=out, prefix=prefix)))
                    stack.enter_context(locked(folder))
        except OSError as error:
            raise BadInput(f"Cannot write reports to {out}: {error.strerror}.") from None
        yield folder


def publish(files: dict[str, bytes], workspace: Path, folder: Path) -> None:
    stage(files, workspace)
    put_in_place(files, workspace, folder)


def stage(files: dict[str, bytes], workspace: Path) -> None:
    """Every file is written before any is moved or replaced, so that a full disk costs no earlier report."""
    for name, content in files.items():
        (workspace / name).write_bytes(content)


def put_in_place(names: Iterable[str], workspace: Path, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for name in names:
        (workspace / name).replace(folder / name)
