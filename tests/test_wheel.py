"""Installed from a wheel or a git URL, dsrepro makes a report with no checkout in sight."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from support import assert_report_is_whole, result_in
from test_notebooks_curves import SMALL_4550

# With the notebook's own test, whose stored runs it can use.
pytestmark = [pytest.mark.wheel, pytest.mark.xdist_group("4550")]
REPOSITORY = Path(__file__).parents[1]


def run(*command, cwd):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    ran = subprocess.run(
        list(map(str, command)), cwd=cwd, env=variables, capture_output=True, text=True, check=False
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout


def new_environment(folder):
    """With links to our other packages, which spares installing 5 GB of torch again."""
    run(sys.executable, "-m", "venv", "--without-pip", folder, cwd=folder.parent)
    (packages,) = folder.glob("lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "dsrepro" not in entry.name:
            (packages / entry.name).symlink_to(entry)
    (folder / "share").symlink_to(Path(sys.prefix, "share"))  # nbconvert's templates.
    return folder / "bin"


def test_an_installed_dsrepro_makes_a_report(tmp_path):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", REPOSITORY, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    options = [word for name, value in SMALL_4550.items() for word in ("-p", f"{name}={value}")]
    for name, requirement in {"wheel": wheel, "git": f"git+{REPOSITORY.as_uri()}"}.items():
        (home := tmp_path / name).mkdir()
        programs = new_environment(home / "environment")
        run(programs / "python", "-m", "pip", "install", requirement, cwd=home)
        assert str(home) in run(
            programs / "python", "-c", "import dsrepro; print(dsrepro.__file__)", cwd=home
        )
        run(programs / "dsrepro", "report", 4550, *options, "--device", "cpu", cwd=home)
        (folder,) = home.glob("reports/4550_*")
        assert_report_is_whole(folder)
        # Two seeds of twelve steps show the wrong gradient, and cannot show the worse loss.
        assert result_in(folder)["verdict"] == "partly_reproduced"
