"""`dsrepro pack`, and installing and running from its folder with the network off."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

import nbformat
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from dsrepro import BadInput, check, releases_between, reported
from dsrepro.downloads import pretrained, resnet_weights
from dsrepro.packing import gather as gathering
from dsrepro.packing.gather import gather, needs_of
from dsrepro.packing.logbook import Logbook
from dsrepro.publish.catalog import find_notebooks
from dsrepro.system.errors import DownloadFailed
from dsrepro.system.folders import Pack
from support import BASE, assert_report_is_whole, dsrepro, result_in, write_notebook

REPOSITORY = Path(__file__).parents[1]
QUICK_MODEL = re.compile(r'^model = model or (?:\(".*" if full else )?"(small|[^"]+/[^"]+)"', re.MULTILINE)
QUOTED_VERSION = re.compile(r'"(0\.\d+\.\d+)"')


@pytest.mark.parametrize("notebook", find_notebooks([]), ids=lambda path: path.stem.partition("_")[0])
def test_what_a_notebook_names_is_listed(notebook):
    code = "\n".join(cell.source for cell in nbformat.read(notebook, 4).cells if cell.cell_type == "code")
    needs = needs_of([notebook.stem.partition("_")[0]])
    named = QUOTED_VERSION.findall(code)
    assert set(named) <= set(needs.versions())
    assert bool(needs.weights) == ("resnet_weights(" in code)
    assert set(QUICK_MODEL.findall(code)) - {"small"} == set(needs.models)
    if "bisect(" in code:  # Its ends are the first two parameters that name a release.
        assert set(releases_between(named[0], named[1])) <= set(needs.versions())


def test_what_the_gpu_tests_name_is_listed():
    files = [REPOSITORY / f"tests/test_{name}.py" for name in ("gpu", "gpu_watch", "watch", "collectives")]
    named = QUOTED_VERSION.findall("".join(path.read_text() for path in files))
    assert set(named) == set(needs_of(["test-gpu"]).versions())


def test_the_releases_that_5175_takes_from_its_thread_are_listed():
    assert set(reported(5175)["versions"]["around later changes"]) <= set(needs_of(["5175"]).versions())


@pytest.mark.parametrize(
    ("names", "python", "also", "message"),
    [
        (["4551"], "3.12", [], "Did you mean '4550'"),
        ([], "3.12.3", [], "such as 3.12"),
        ([], "3.10", [], "from 3.11"),
        ([], "3.12", ["sklearn"], "scikit-learn"),
        (["1436"], "3.12", [], "holds other files"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_touched(tmp_path, names, python, also, message):
    (tmp_path / "wheels").mkdir()
    with pytest.raises(BadInput, match=message):
        gather(tmp_path, names, python, also)
    assert [path.name for path in tmp_path.iterdir()] == ["wheels"]


def test_what_a_pack_lacks_is_named(tmp_path, monkeypatch):
    (pack := Pack(tmp_path / "pack")).releases.mkdir(parents=True)
    monkeypatch.setenv("DSREPRO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("DSREPRO_PACK", str(pack.folder))
    with pytest.raises(BadInput, match="has finished"):
        releases_between("0.18.2")
    pack.published.write_text("0.18.2\n0.18.3")
    pack.python.touch()
    pack.requirements.touch()
    assert releases_between("0.18.2") == ["0.18.2", "0.18.3"]
    finding = check(BASE.but(release="0.18.3"))
    assert (finding.verdict, "not in the pack" in finding.summary) == ("cannot_test", True)
    with pytest.raises(DownloadFailed, match="The pack has no whole copy"):
        resnet_weights("resnet18")
    with pytest.raises(DownloadFailed, match="not in the pack"):
        pretrained("somebody/unpacked")
    pack.model("somebody/packed").mkdir(parents=True)
    assert pretrained("somebody/packed") == pack.model("somebody/packed")


def stock_python(folder):
    """Links to our torch and the other stock packages with what they require, and nothing else."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (packages,) = folder.glob("lib/*/site-packages")
    waiting, seen, entries = list(map(Requirement, gathering.STOCK)), set(), set()
    while waiting:
        requirement = waiting.pop()
        if (key := (canonicalize_name(requirement.name), *sorted(requirement.extras))) not in seen:
            seen.add(key)
            found = metadata.distribution(requirement.name)
            entries |= {file.parts[0] for file in found.files}
            for each in map(Requirement, found.requires or []):
                extras = ["", *requirement.extras]
                if not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in extras):
                    waiting.append(each)
    for entry in entries - {"..", "__pycache__"}:
        (packages / entry).symlink_to(Path(sysconfig.get_path("purelib"), entry))
    return folder / "bin/python"


OFFLINE = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
NOTEBOOK = """
import pandas as pd
from dsrepro import Run, Study, check, plots, releases_between
from dsrepro.downloads import resnet_weights

study = Study(1, "Offline")
config = {"train_batch_size": 8, "optimizer": {"type": "SGD", "params": {"lr": 0.1}}}
runs = [Run(config=config, steps=2, device="cpu", release=release) for release in (None, "0.8.0")]
facts = [study.finding(check(run)).verdict for run in runs]
facts += [resnet_weights("resnet18").name, *releases_between("0.18.2", "0.18.3")]
study.conclude(
    "cannot_test", " ".join(facts), next_action="",
    figure=plots.bars({"a": 1}, "", ""), table=pd.DataFrame({"a": [1]}),
)
"""


@pytest.mark.wheel
def test_a_machine_with_only_torch_and_no_network_installs_and_reports_from_a_pack(tmp_path):
    if not shutil.which("unshare") or subprocess.run([*OFFLINE, "true"], check=False).returncode:
        assert not os.environ.get("CI"), "CI must be able to turn the network off"
        pytest.skip("turning the network off needs root, unshare and ip")
    packed = dsrepro("pack", tmp_path / "the pack", 2724)
    assert packed.returncode == 0, packed.stderr
    # Whatever pip or the hub's client keeps on this disk is out of reach too.
    variables = {name: os.environ[name] for name in ("PATH", "LANG") if name in os.environ} | {
        "HOME": str(tmp_path / "home"),
        "PIP_CONFIG_FILE": os.devnull,
        "DSREPRO_PACK": str(tmp_path / "the pack"),
    }

    def offline(*command, cwd=tmp_path):
        ran = subprocess.run(
            [*OFFLINE, *command], cwd=cwd, env=variables, capture_output=True, text=True, check=False
        )
        assert ran.returncode == 0, ran.stdout + ran.stderr
        return ran.stdout

    # These three are what `make reports` and `make test-gpu` run.
    offline(stock_python(tmp_path / "stock"), REPOSITORY / "lib/dsrepro/packing/install.py", "venv")
    write_notebook(tmp_path / "notebooks/1_offline.ipynb", NOTEBOOK)
    offline("venv/bin/dsrepro", "report", "1")
    gpu_tests = offline(tmp_path / "venv/bin/python", "-m", "pytest", "-m", "gpu", "--co", cwd=REPOSITORY)

    assert "test_zero_stages_agree" in gpu_tests
    assert_report_is_whole(tmp_path / "reports/1_offline")
    headline = result_in(tmp_path / "reports/1_offline")["headline"]
    assert headline == "agrees agrees resnet18.safetensors 0.18.2 0.18.3"
    assert not list(tmp_path.glob("venv/lib/*/site-packages/torch"))

    # A visit installs by itself. It is ended here as a scheduler would, once it has come to the report.
    book = Logbook(tmp_path / "results")
    command = [
        *OFFLINE,
        tmp_path / "stock/bin/python",
        REPOSITORY / "lib/dsrepro/packing/visit.py",
        book.folder,
    ]
    command += ["--device=cpu", "--venv=visited"]
    with subprocess.Popen(command, cwd=tmp_path, env=variables, stdout=subprocess.PIPE, text=True) as job:
        assert any(line.startswith("check, two ranks") for line in job.stdout)
        job.terminate()
        job.communicate()
    states = [entry.state for entry in book.entries().values()]
    assert (job.returncode, states) == (3, [*["passed"] * 4, "waiting"]), book.log.read_text()
