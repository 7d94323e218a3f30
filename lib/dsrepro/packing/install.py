"""Makes an environment over this Python's own packages, and installs the checkout and a pack's wheels in it.

Run as `DSREPRO_PACK=FOLDER python3 lib/dsrepro/packing/install.py VENV`. It needs only the standard library.
"""

# The docstring above is also this script's usage message.

import site
import subprocess
import sys
import sysconfig
import venv
from importlib import util
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[3]
# These are installed even if the machine has them. They bring programs or templates, which are looked for in
# the new environment alone.
_ALWAYS_INSTALLED = ("pip", "ninja", "nbconvert")


def install(environment: Path) -> None:
    """Installs dsrepro and what it requires into `environment`. The machine's packages stay as they are."""
    # These cannot be imported until the end of this file has put the checkout on the path.
    from dsrepro.system.errors import BadInput
    from dsrepro.system.folders import PACK_VARIABLE, pack_in_use

    pack = pack_in_use()
    if not pack:
        raise BadInput(f"Set {PACK_VARIABLE} to the folder that `dsrepro pack` made.")
    running = sysconfig.get_python_version()
    packed = pack.python.read_text()
    if running != packed:
        raise BadInput(
            f"The pack is for Python {packed}, and this is {running}. Pack with --python-version {running}."
        )
    if not util.find_spec("torch"):
        raise BadInput(f"{sys.executable} has no torch. Use the Python that has (PYTHON= for make).")
    if environment.resolve() != Path(sys.prefix).resolve():
        _make_over_this_python(environment)
    # The environment has no pip yet, and Python can run pip from inside its wheel.
    pip_wheel = next(pack.wheels.glob("pip-*.whl"))
    pip = [str(environment / "bin/python"), str(pip_wheel / "pip")]
    command = [*pip, "install", "--quiet", "--no-index", "--find-links", str(pack.wheels)]
    for arguments in (
        ["--no-deps", "--ignore-installed", *_ALWAYS_INSTALLED],
        ["--requirement", str(pack.requirements)],
        ["--no-deps", "--editable", str(CHECKOUT)],
    ):
        if subprocess.run([*command, *arguments], check=False).returncode:
            raise BadInput("pip failed. If it found no version of a package, pack again with --also NAME.")


def _make_over_this_python(environment: Path) -> None:
    """Makes a virtual environment that also sees this Python's packages, above all its torch."""
    venv.create(environment, symlinks=True)
    # --system-site-packages would skip this Python's packages if it is a virtual environment itself.
    site_folders = (*site.getsitepackages(), site.getusersitepackages())
    sites = [folder for folder in sys.path if folder in site_folders]
    lines = [f"import site; site.addsitedir({folder!r})\n" for folder in sites]
    packages = sysconfig.get_path("purelib", "venv", vars={"base": str(environment)})
    Path(packages, "the-machines-own.pth").write_text("".join(lines))


if __name__ == "__main__":
    sys.path[0] = str(CHECKOUT / "lib")
    from dsrepro.system.errors import PlainError

    if len(sys.argv) != 2:
        sys.exit(__doc__)
    try:
        install(Path(sys.argv[1]).absolute())
    except PlainError as error:
        sys.exit(f"Error: {error}")
