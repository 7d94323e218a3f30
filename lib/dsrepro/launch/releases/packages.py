"""Makes an interpreter with other versions of transformers, peft and accelerate, over this one's packages."""

import site
import sys
import sysconfig
import venv
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

from dsrepro.launch.releases.pip import NotInstalled, PipFailed, pip
from dsrepro.system import digests
from dsrepro.system.cache import cache_folder, made_once
from dsrepro.system.pack import pack_in_use

# pip must not replace these to suit an old transformers: one takes gigabytes, and the rest are built on it.
_KEPT = ("torch", "torchvision", "numpy", "deepspeed")


def interpreter_with(versions: Mapping[str, str]) -> Path:
    """It takes wheels only, so no code of a version that a stranger has named runs as it is installed."""
    if pack_in_use():
        raise NotInstalled("A pack has no other versions of them.")
    pins = [f"{name}=={version}" for name, version in sorted(versions.items())]
    kept = [f"{name}=={metadata.version(name)}" for name in _KEPT]
    target = cache_folder("releases") / f"packages.{digests.of_value([sys.prefix, pins, kept])[:12]}"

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
