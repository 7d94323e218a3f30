"""Installs a release into the cache. Its folder appears whole, or not at all."""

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
from dsrepro.system.folders import VARIABLE, pack_in_use
from dsrepro.values.release_name import is_version, short_name, split_commit

# MERGED: (was edited.py) A scratch copy of a DeepSpeed, in which to try edits.


NAME = "edited"


class EditedCopy:
    def __init__(self, package: Path, folder: Path) -> None:
        self._package, self._folder = package, folder
        self._edited: list[str] = []
        shutil.copytree(package, folder / "deepspeed")
        for info in package.parent.glob("deepspeed-*.dist-info"):
            shutil.copytree(info, folder / info.name)

    def with_files(self, texts: Mapping[str, str]) -> str:
        """Makes it the original but for these files, and gives the `release` that runs it."""
        with writing_to(self._folder):
            for file in self._edited:
                self._cleared(file)
                if (self._package / file).exists():
                    shutil.copy2(self._package / file, self._folder / "deepspeed" / file)
            self._edited = list(texts)
            for file, text in texts.items():
                self._cleared(file).write_text(text, encoding="utf-8")
        return str(self._folder)

    def _cleared(self, file: str) -> Path:
        """A cached .pyc would hide an edit of the same length within the same second."""
        path = self._folder / "deepspeed" / file
        path.parent.mkdir(parents=True, exist_ok=True)
        for stale in [path, *path.parent.glob(f"__pycache__/{path.stem}.*.pyc")]:
            stale.unlink(missing_ok=True)
        return path


@contextmanager
def edited_copy(package: Path) -> Iterator[EditedCopy]:
    with tempfile.TemporaryDirectory(dir=cache_folder("scratch"), prefix="edit-") as scratch:
        with writing_to(Path(scratch)):
            copy = EditedCopy(package, Path(scratch, NAME))
        yield copy


def is_edited_copy(release: str) -> bool:
    folder = Path(release)
    return folder.name == NAME and folder.parent.parent == cache_folder("scratch").resolve()


# MERGED: (was install.py) Installs a release into the cache. Its folder appears whole, or not at all.


MOST_AT_ONCE = 4
Built = TypeVar("Built")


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
    """An error or an interruption stops every pip that they have started."""
    distinct = list(dict.fromkeys(releases))
    pool = ThreadPoolExecutor(min(devices.cores(), MOST_AT_ONCE))
    futures = [pool.submit(build, release) for release in distinct]
    try:
        return {release: future.result() for release, future in zip(distinct, futures, strict=True)}
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        while not all(future.done() for future in futures):
            stop_all()
            wait(futures, timeout=0.1)


def install(release: str) -> Path:
    """The folder that goes first on the ranks' import path."""
    if is_edited_copy(release):
        return Path(release)
    name, copy_source = _source(release)
    target = cache_folder("releases") / name
    if copy_source is None and not _is_whole(target):
        index.published(release)

    def make(whole: Path) -> None:
        work = whole.parent
        print(f"Installing DeepSpeed {short_name(release)} into the cache.", file=sys.stderr, flush=True)
        if copy_source:
            copy_source(work / "source")
            requirement, variables = str(work / "source"), {"DS_BUILD_STRING": f"+{name}"}
        else:
            requirement, variables = _published(release), {}
        _build(requirement, work, variables).replace(whole)

    return made_once(target, make, _is_whole)


def _source(release: str) -> tuple[str, Callable[[Path], None] | None]:
    """The folder's name, and for a checkout what copies its source."""
    if is_version(release):
        return release, None
    folder, revision = split_commit(release)
    if revision is None:
        return f"local.{checkout.digest(folder)[:12]}", partial(checkout.copy_work_tree, folder)
    commit = checkout.commit_id(folder, revision)
    return f"git.{commit[:12]}", partial(checkout.copy_commit, folder, commit)


def _published(version: str) -> str:
    """What pip is asked for."""
    if not (pack := pack_in_use()):
        return f"deepspeed=={version}"
    if not (wheel := pack.release(version)):
        raise NotInstalled(f"It is not in the pack, and the network is not used while {VARIABLE} is set.")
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


# MERGED: (was packages.py) Makes an interpreter with other versions of transformers, peft and accelerate,
# MERGED: over this one's packages.


# pip must not replace these to suit an old transformers: one takes gigabytes, and the rest are built on it.
_KEPT = ("torch", "torchvision", "numpy", "deepspeed")


def interpreter_with(versions: Mapping[str, str]) -> Path:
    """It takes wheels only, so no code of a version that a stranger has named runs as it is installed."""
    if pack_in_use():
        raise NotInstalled("A pack has no other versions of them.")
    pins = [f"{name}=={version}" for name, version in sorted(versions.items())]
    kept = [f"{name}=={metadata.version(name)}" for name in _KEPT]
    target = cache_folder("releases") / f"packages.{files.of_value([sys.prefix, pins, kept])[:12]}"

    def make(environment: Path) -> None:
        print(f"Installing {', '.join(pins)} into the cache.", file=sys.stderr, flush=True)
        venv.create(environment, symlinks=True)
        packages = sysconfig.get_path("purelib", "venv", vars={"base": str(environment)})
        lines = [f"import site; site.addsitedir({folder!r})\n" for folder in site.getsitepackages()]
        Path(packages, "borrowed.pth").write_text("".join(lines))
        python = str(environment / "bin/python")
        install = ["--python", python, "install", "--only-binary=:all:"]
        try:
            pip(*install, *pins, *kept, cwd=environment.parent)
        except PipFailed:
            # An old accelerate asks for an older NumPy, and runs with ours. Only transformers needs its own.
            own = [pin for pin in pins if pin.startswith("transformers==")]
            pip(*install, *own, *kept, cwd=environment.parent)
            pip(*install, "--no-deps", *pins, cwd=environment.parent)

    return made_once(target, make) / "bin/python"
