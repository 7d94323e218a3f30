"""How does a release's name become a folder that the ranks can import DeepSpeed from?

`install` takes a version, a checkout or a commit, and has pip build it into the cache, without dependencies
or kernels. The folder appears whole, or not at all. `edited_copy` makes a scratch copy in which a search can
try edits, and `interpreter_with` makes a Python with a reporter's versions of transformers, peft and
accelerate.
"""

import shutil
import site
import sys
import sysconfig
import tempfile
import venv
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import TypeVar

from dsrepro.launch import setbacks
from dsrepro.launch.machine import devices
from dsrepro.launch.releases import checkout, index
from dsrepro.launch.releases.index import NotInstalled, PipFailed, Stopped, pip, stop_all
from dsrepro.system import files
from dsrepro.system.cache import cache_folder, made_once
from dsrepro.system.errors import writing_to
from dsrepro.system.folders import PACK_VARIABLE, pack_in_use
from dsrepro.values.release_name import is_version, short_name, split_commit

_EDITED_FOLDER = "edited"
MOST_AT_ONCE = 4
Built = TypeVar("Built")
# pip must not replace these to suit an old transformers: one takes gigabytes, and the rest are built on it.
_KEPT_PACKAGES = ("torch", "torchvision", "numpy", "deepspeed")


def install_all(releases: Iterable[str]) -> dict[str, Path | NotInstalled]:
    """Each release's folder, or why it has none."""

    def attempt(release: str) -> Path | NotInstalled:
        try:
            return install(release)
        except NotInstalled as error:
            setbacks.note()
            return NotInstalled(f"DeepSpeed {short_name(release)} could not be installed. {error}")

    return side_by_side(attempt, releases)


def side_by_side(build: Callable[[str], Built], releases: Iterable[str]) -> dict[str, Built]:
    """Calls `build` for each release in threads. An error or interruption stops all their pips."""
    distinct = list(dict.fromkeys(releases))
    pool = ThreadPoolExecutor(min(devices.cores(), MOST_AT_ONCE))
    futures = [pool.submit(build, release) for release in distinct]
    try:
        return {release: future.result() for release, future in zip(distinct, futures, strict=True)}
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        # A thread may start another pip after one was killed, so this repeats until all have ended.
        while not all(future.done() for future in futures):
            stop_all()
            wait(futures, timeout=0.1)


def install(release: str) -> Path:
    """Installs a release unless the cache has it, and gives the folder for the ranks' import path."""
    if is_edited_copy(release):
        return Path(release)
    name, copy_source = _name_and_copier(release)
    target = cache_folder("releases") / name
    if copy_source is None and not _is_whole(target):
        # This refuses a version that does not exist, and names the nearest ones.
        index.published(release)

    def make(whole: Path) -> None:
        work = whole.parent
        print(f"Installing DeepSpeed {short_name(release)} into the cache.", file=sys.stderr, flush=True)
        if copy_source:
            copy_source(work / "source")
            requirement = str(work / "source")
            variables = {"DS_BUILD_STRING": f"+{name}"}
        else:
            requirement = _requirement(release)
            variables = {}
        _build(requirement, work, variables).replace(whole)

    return made_once(target, make, _is_whole)


def _name_and_copier(release: str) -> tuple[str, Callable[[Path], None] | None]:
    """The folder's name, and for a checkout what copies its source."""
    if is_version(release):
        return release, None
    folder, revision = split_commit(release)
    if revision is None:
        return f"local.{checkout.digest(folder)[:12]}", partial(checkout.copy_work_tree, folder)
    commit = checkout.commit_id(folder, revision)
    return f"git.{commit[:12]}", partial(checkout.copy_commit, folder, commit)


def _requirement(version: str) -> str:
    """What pip is asked for to get a published version: its name, or its wheel in the pack."""
    pack = pack_in_use()
    if not pack:
        return f"deepspeed=={version}"
    wheel = pack.release(version)
    if not wheel:
        raise NotInstalled(
            f"It is not in the pack, and the network is not used while {PACK_VARIABLE} is set."
        )
    return str(wheel)


def _is_whole(folder: Path) -> bool:
    return (folder / "deepspeed/__init__.py").is_file() and any(folder.glob("deepspeed-*.dist-info"))


def _build(requirement: str, work: Path, variables: dict[str, str]) -> Path:
    built = work / "built"
    build_with_pip(["install", "--target", str(built), requirement], work, variables)
    if not _is_whole(built):
        raise NotInstalled("What was built holds no deepspeed package.")
    return built


def build_with_pip(command: list[str], work: Path, variables: dict[str, str]) -> None:
    """Runs a pip command that calls DeepSpeed's setup.py, in the empty folder `work`."""
    hidden = work / "without-torch"
    hidden.mkdir()
    (hidden / "torch.py").write_text("raise ImportError")
    variables = variables | {"DS_BUILD_OPS": "0", "TMPDIR": str(work), "GIT_CEILING_DIRECTORIES": str(work)}
    arguments = [*command, "--no-deps", "--no-build-isolation"]
    try:
        # setup.py runs twice, and importing torch is most of its time. Few releases insist on it.
        pip(*arguments, cwd=work, variables=variables | {"PYTHONPATH": str(hidden), "DS_ACCELERATOR": "cuda"})
    except Stopped:
        raise
    except NotInstalled:
        # Though it compiles nothing, setup.py runs nvcc if it sees a GPU, or is told of no architecture.
        without_nvcc = {"CUDA_VISIBLE_DEVICES": "", "TORCH_CUDA_ARCH_LIST": "8.0"}
        pip(*arguments, cwd=work, variables=variables | without_nvcc)


class EditedCopy:
    """A scratch copy of a DeepSpeed package, in which to try edits."""

    def __init__(self, package: Path, folder: Path) -> None:
        self._package = package
        self._folder = folder
        self._edited: list[str] = []
        shutil.copytree(package, folder / "deepspeed")
        for info in package.parent.glob("deepspeed-*.dist-info"):
            shutil.copytree(info, folder / info.name)

    def with_files(self, texts: Mapping[str, str]) -> str:
        """Makes it the original but for these files, and gives the `release` that runs it."""
        with writing_to(self._folder):
            for file in self._edited:
                self._clear(file)
                if (self._package / file).exists():
                    shutil.copy2(self._package / file, self._folder / "deepspeed" / file)
            self._edited = list(texts)
            for file, text in texts.items():
                self._clear(file).write_text(text, encoding="utf-8")
        return str(self._folder)

    def _clear(self, file: str) -> Path:
        """Removes a file and its .pyc, which would hide an edit of the same length within the same second."""
        path = self._folder / "deepspeed" / file
        path.parent.mkdir(parents=True, exist_ok=True)
        for stale in [path, *path.parent.glob(f"__pycache__/{path.stem}.*.pyc")]:
            stale.unlink(missing_ok=True)
        return path


@contextmanager
def edited_copy(package: Path) -> Iterator[EditedCopy]:
    """Gives a copy of the `deepspeed` folder `package`, and removes it afterwards."""
    with tempfile.TemporaryDirectory(dir=cache_folder("scratch"), prefix="edit-") as scratch:
        with writing_to(Path(scratch)):
            copy = EditedCopy(package, Path(scratch, _EDITED_FOLDER))
        yield copy


def is_edited_copy(release: str) -> bool:
    """Whether `release` came from `EditedCopy.with_files`, and so needs no installing."""
    folder = Path(release)
    return folder.name == _EDITED_FOLDER and folder.parent.parent == cache_folder("scratch").resolve()


def interpreter_with(versions: Mapping[str, str]) -> Path:
    """Makes a Python with these versions of packages over this one's packages, and gives its path.

    It takes wheels only, so no code of a version that a stranger has named runs as it is installed.
    """
    if pack_in_use():
        raise NotInstalled("A pack has no other versions of them.")
    pins = [f"{name}=={version}" for name, version in sorted(versions.items())]
    kept = [f"{name}=={metadata.version(name)}" for name in _KEPT_PACKAGES]
    target = cache_folder("releases") / f"packages.{files.hash_of_value([sys.prefix, pins, kept])[:12]}"

    def make(environment: Path) -> None:
        print(f"Installing {', '.join(pins)} into the cache.", file=sys.stderr, flush=True)
        venv.create(environment, symlinks=True)
        packages = sysconfig.get_path("purelib", "venv", vars={"base": str(environment)})
        lines = [f"import site; site.addsitedir({folder!r})\n" for folder in site.getsitepackages()]
        Path(packages, "borrowed.pth").write_text("".join(lines))
        python = str(environment / "bin/python")
        pip_install = ["--python", python, "install", "--only-binary=:all:"]
        try:
            pip(*pip_install, *pins, *kept, cwd=environment.parent)
        except PipFailed:
            # An old accelerate asks for an older NumPy, and runs with ours. Only transformers needs its own.
            transformers_pins = [pin for pin in pins if pin.startswith("transformers==")]
            pip(*pip_install, *transformers_pins, *kept, cwd=environment.parent)
            pip(*pip_install, "--no-deps", *pins, cwd=environment.parent)

    return made_once(target, make) / "bin/python"
