"""Which reports a build leaves as they are, and in which order it makes the others."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from dsrepro import downloads, make_reports
from dsrepro.launch import setbacks
from dsrepro.launch.machine import devices, environment
from dsrepro.launch.planning import plan
from dsrepro.publish import build
from dsrepro.publish.parameters import read_notebook
from dsrepro.publish.up_to_date import Inputs
from support import BASE, result_in, write_notebook

# A notebook in the working folder takes the place of the collection's that has its name.
NAME = next(Path(__file__).parents[1].glob("notebooks/3901_*.ipynb")).stem
PARAMETERS = """
profile: Literal["quick", "full"] = "quick"
source: str = "weights.txt"
seed: int = 0
"""
CONCLUDES = """
from dsrepro import Study
print("ran", file=open("log" + ".txt", "a"))
Study(3901, "A title").conclude("reproduced", "It is so.")
"""


def write(*sources, name=NAME):
    parameters = f"from typing import Literal\n{PARAMETERS}"
    return write_notebook(Path(f"notebooks/{name}.ipynb"), *sources, parameters=parameters)


def digest(name=NAME, **values):
    return Inputs().digest(name, read_notebook(Path(f"notebooks/{name}.ipynb")), values)


def runs_after_a_build():
    make_reports(NAME)
    return len(Path("log.txt").read_text().split())


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data/scripts").mkdir(parents=True)
    write(CONCLUDES)


def test_a_second_build_runs_nothing_gives_the_same_rows_and_writes_a_lost_index():
    first = make_reports(NAME)
    index = Path("reports/index.html").read_bytes()
    Path("reports/index.html").unlink()
    assert make_reports(NAME).equals(first)
    assert Path("log.txt").read_text() == "ran\n"
    assert Path("reports/index.html").read_bytes() == index
    assert result_in(Path("reports", NAME))["inputs"] == digest()


@pytest.mark.slow
def test_a_report_is_made_again_if_it_is_not_whole_or_if_that_is_asked_for(monkeypatch):
    report = Path("reports", NAME)
    assert runs_after_a_build() == 1
    (report / "executed.ipynb").unlink()
    assert runs_after_a_build() == 2
    (report / "error.html").touch()
    assert runs_after_a_build() == 3
    monkeypatch.setenv("DSREPRO_FRESH", "1")
    assert runs_after_a_build() == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    "source",
    [
        CONCLUDES.replace('"reproduced"', '"cannot_test"'),
        "from dsrepro.launch import setbacks; setbacks.note()" + CONCLUDES,
        "open('data/scripts/' + 'new.py', 'w').close()" + CONCLUDES,
    ],
    ids=["cannot test", "a run that the machine stopped", "an input changes meanwhile"],
)
def test_a_report_that_another_try_may_change_gets_no_digest(source):
    write(source)
    assert runs_after_a_build() == 1
    assert "inputs" not in result_in(Path("reports", NAME))


def test_a_run_that_the_machine_stopped_is_a_setback_and_a_crash_is_none(monkeypatch, tmp_path):
    monkeypatch.setenv(setbacks.MARK, str(tmp_path / "mark"))
    (planned,) = plan([("one", BASE)])
    planned.record("crashed", raised_in="deepspeed")
    planned.record("crashed", raised_in="deepspeed", ran_out=True)
    planned.record("cannot_test", error="This release lacks it.", failed_rank=0)
    assert not Path("mark").exists()
    planned.record("crashed", ran_out=True)
    assert Path("mark").exists()


def test_each_input_changes_the_digest(monkeypatch, tmp_path):
    package = tmp_path / "package"
    shutil.copytree(environment.PACKAGE, package, ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(environment, "PACKAGE", package)
    changes = {
        "nothing": lambda: None,
        "the notebook": lambda: write(CONCLUDES, "1"),
        "the thread": lambda: Path("data/3901.json").write_text("{}"),
        "its words": lambda: Path("data/3901.toml").touch(),
        "a script": lambda: Path("data/scripts/train.py").touch(),
        "a default's file": lambda: Path("weights.txt").write_text("1"),
        "that file's contents": lambda: Path("weights.txt").write_text("2"),
        "a template": lambda: (package / "publish/templates/index.html").write_text(""),
        "a variable": lambda: monkeypatch.setenv("MKL_CBWR", "COMPATIBLE"),
        "the cores": lambda: monkeypatch.setattr(devices, "cores", lambda: 999),
        "a GPU": lambda: monkeypatch.setattr(devices, "gpus", lambda: [devices.Gpu("0", "H100", 80)]),
        "a package": lambda: (
            Path("more/new-1.dist-info").mkdir(parents=True),
            monkeypatch.syspath_prepend("more"),
        ),
    }
    seen = {None: "no digest"}
    for what, change in changes.items():
        change()
        assert seen.setdefault(digest(), what) == what
    assert digest(seed=1) not in seen
    Path("data/966.toml").touch()
    monkeypatch.setenv("TERM", "another")
    assert seen[digest()] == "a package"


def test_a_checkout_counts_by_its_files_and_a_branch_by_its_commit():
    def commit(text):
        Path("clone/deepspeed/__init__.py").write_text(text)
        for words in ("add .", "-c user.name=a -c user.email=a@example.org commit --quiet --message=a"):
            subprocess.run(["git", *words.split()], cwd="clone", check=True)
        return digest(source="clone"), digest(source="clone@HEAD")

    Path("clone/deepspeed").mkdir(parents=True)
    Path("clone/setup.py").touch()
    subprocess.run(["git", "init", "--quiet"], cwd="clone", check=True)
    assert len({None, *commit("1"), *commit("2")}) == 5


def test_a_model_counts_by_its_revision(monkeypatch):
    name = next(Path(__file__).parents[1].glob("notebooks/643_*.ipynb")).stem
    write(CONCLUDES, name=name)
    found = []
    for revision in ("a", "b", None):
        monkeypatch.setattr(downloads, "revision_of", lambda model, revision=revision: revision)
        found.append(digest(name))
    assert len(set(found)) == 3 and found[2] is None


def test_what_can_change_behind_its_name_has_no_digest():
    Path("mine.py").write_text("def train(): ...")
    assert digest(source="0.18.2") and digest(profile="quick")
    for values in ({"source": "someone/model"}, {"source": "mine.py:train"}, {"profile": "full"}):
        assert digest(**values) is None
    write("import mine", CONCLUDES)
    assert digest() is None
    write(CONCLUDES, name="3901_my_own")
    assert digest("3901_my_own") is None


def test_the_longest_is_made_first_and_one_never_made_counts_as_long():
    for name, seconds in {"short": 5, "long": 50}.items():
        Path("out", name).mkdir(parents=True)
        Path("out", name, "result.json").write_text(json.dumps({"provenance": {"seconds": seconds}}))
    assert build.longest_first(["short", "long", "new"], Path("out")) == ["new", "long", "short"]


@pytest.mark.parametrize(
    ("cores", "gigabytes", "gpus", "device", "room"),
    [
        (2, 24, 0, None, 2),
        (16, 128, 0, None, 9),
        (16, 20, 0, None, 3),
        (16, 2, 0, None, 1),
        (16, 128, 1, None, 2),
        (16, 128, 1, "cpu", 9),
    ],
)
def test_as_many_run_at_once_as_there_is_room_for(monkeypatch, cores, gigabytes, gpus, device, room):
    monkeypatch.setattr(devices, "cores", lambda: cores)
    monkeypatch.setattr(devices, "gpus", lambda: [devices.Gpu("0", "H100", 80)] * gpus)
    monkeypatch.setattr(build, "usable_memory", lambda: gigabytes * 1e9)
    assert build.room_for_notebooks(device) == room
