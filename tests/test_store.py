"""A run is reused only if all its inputs are known to be the same, and an answer says when one was."""

import json
import os
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from dsrepro import BadInput, Finding, stored, train
from dsrepro.cli.commands import app
from dsrepro.launch import per_call, reuse, store
from dsrepro.launch.machine import environment
from dsrepro.launch.planning import plan
from dsrepro.publish.kernels import Kernel
from dsrepro.publish.one_report import execute
from dsrepro.publish.parameters import read_notebook
from dsrepro.system.cache import cache_folder
from dsrepro.values.record import PARTLY_FROM_STORE
from dsrepro.worker.hooks import in_mode, mirror_early_step
from support import BASE, CONFIG, PLAIN, dsrepro, write_notebook

WORKLOAD = """
import pathlib
import torch
from dsrepro import Workload
{extra}

def constant(folder=None):
    data = torch.utils.data.TensorDataset(torch.ones(64, 1), torch.ones(64))
    value = {value}
    return Workload(torch.nn.Linear(1, 1), data, loss=lambda outputs, _: 0 * outputs.sum() + value)
"""


def key(run):
    (each,) = plan([("arm", run)])
    return store.key_of([each])


def loss_and_origin(run):
    record = train(run)
    return record.steps["loss"].iloc[0], record.from_store


def test_a_stored_run_is_the_run_that_was_made():
    run = BASE.but(seed=101)
    first, second = train(run), train(run)
    assert (first.from_store, second.from_store) == (False, True)
    assert first.steps.equals(second.steps)
    assert first.notes == second.notes


def test_the_key_covers_each_field_that_matters(monkeypatch):
    changes = {"seed": 1, "steps": 5, "ranks": 4, "precision": "bf16", "engine": "ddp", "device": "cuda"}
    changes |= {"options": {"width": 8}, "workload": "transformer", "hooks": [key], "replay": 1, "epochs": 1}
    keys = [key(BASE), key(BASE.with_config({"zero_optimization.stage": 1}))]
    keys += [key(BASE.but(**{name: value})) for name, value in changes.items()]
    assert key(BASE.but(time_limit=5)) == keys[0]
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "avx2")
    keys.append(key(BASE))
    assert len(set(keys)) == len(keys)


@pytest.mark.parametrize(
    "damage", [lambda text: text[:200], lambda text: text.replace('"lr": 0.001', '"lr": 0.002')]
)
def test_a_damaged_entry_is_run_again(damage):
    run = PLAIN.but(seed=102)
    train(run)
    path = cache_folder("runs") / f"{key(run)}.json"
    path.write_text(damage(path.read_text()))
    record = train(run)
    assert not record.from_store
    assert record.steps["lr"].tolist() == [0.001] * 4
    assert json.loads(path.read_text())["format"] == 2


@pytest.mark.parametrize(
    ("extra", "value", "edited"),
    [
        ("from sibling import VALUE", "VALUE", "sibling.py"),
        ("", "float(pathlib.Path('value.txt').read_text().split()[-1])", "value.txt"),
        ("", "float((folder / 'value.txt').read_text().split()[-1])", "data/value.txt"),
        ("", "torch.from_file('value.txt', size=9, dtype=torch.uint8)[-1] - ord('0')", "value.txt"),
    ],
    ids=["a module that it imports", "a file that it opens", "a folder among its options", "a memory map"],
)
def test_editing_what_a_workload_reads_runs_it_again(tmp_path, monkeypatch, extra, value, edited):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    (tmp_path / "mine.py").write_text(WORKLOAD.format(extra=extra, value=value))
    run = PLAIN.but(workload="mine.py:constant", options={"folder": tmp_path / "data"})
    (tmp_path / edited).write_text("VALUE = 1")
    assert loss_and_origin(run) == (1, False)
    (tmp_path / edited).write_text("VALUE = 2")
    assert loss_and_origin(run) == (2, False)


def watch_for_a_file(training):
    training.watch = lambda: {"exists": Path("appears").exists()}


def test_a_run_with_a_users_hook_is_stored_and_not_reused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = PLAIN.but(hooks=[watch_for_a_file])
    assert not train(run).watched["exists"].any()
    (tmp_path / "appears").touch()
    assert train(run).watched["exists"].all()
    (record,) = stored(cache_folder("runs") / f"{key(run)}.json")
    assert record.watched["exists"].all()


def count_starts(training):
    with Path("starts").open("a") as file:
        file.write(".")


def test_a_users_run_is_made_once_within_a_call(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = PLAIN.but(hooks=[count_starts])
    with reuse.one_call():
        records = [train(run), train(run)]
    assert Path("starts").read_text() == "."
    assert [record.from_store for record in records] == [False, False]
    train(run)
    assert Path("starts").read_text() == ".."


def is_reused(run):
    """Whether a stored result of this run would be taken. Running some of these takes a download."""
    (each,) = plan([("arm", run)])
    path = cache_folder("runs") / f"{key(run)}.json"
    store.save(key(run), [each], [[]])
    try:
        return reuse.find(key(run), [each]) is not None
    finally:
        path.unlink()


def test_only_runs_whose_every_input_is_in_the_key_are_reused(tmp_path):
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked/part").symlink_to(tmp_path / "plain", target_is_directory=True)
    (tmp_path / "plain").mkdir()

    def built_in(workload, **options):
        return PLAIN.but(workload=workload, options=options)

    assert is_reused(built_in("resnet", images=tmp_path / "plain", model="resnet34"))
    assert is_reused(BASE.but(replay=4, hooks=[in_mode(True)], reference_hooks=[mirror_early_step]))
    assert not is_reused(BASE.but(replay=4, reference_hooks=[count_starts]))
    assert not is_reused(built_in("resnet", weights="weights.safetensors"))
    assert not is_reused(built_in("layoutlm", forms=tmp_path / "linked"))
    assert not is_reused(built_in("finetune", pretrained="an-owner/a-model"))
    assert not is_reused(built_in("finetune", pretrained=tmp_path / "plain"))


def test_the_key_covers_variables_but_not_those_of_the_terminal(monkeypatch):
    usual = key(BASE)
    for name in ("SHLVL", "SSH_TTY", "TERM", "MAKEFLAGS", "JPY_PARENT_PID", "DSREPRO_FRESH"):
        monkeypatch.setenv(name, "7")
    assert key(BASE) == usual
    monkeypatch.setenv("ONE_THAT_SOME_LIBRARY_READS", "1")
    assert key(BASE) != usual


def test_the_key_covers_an_edited_library_and_a_new_package(tmp_path, monkeypatch):
    (tmp_path / "peft").mkdir()
    (tmp_path / "peft/__init__.py").write_text("")
    monkeypatch.delitem(sys.modules, "peft", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    usual = key(BASE)
    (tmp_path / "notes.txt").touch()
    assert key(BASE) == usual
    (tmp_path / "peft/__init__.py").write_text("EDITED = True")
    edited = key(BASE)
    (tmp_path / "another-1.0.dist-info").mkdir()
    assert len({usual, edited, key(BASE)}) == 3


def watch_variables(training):
    training.watch = lambda: {name: float(os.environ.get(name, 0)) for name in ("MINE", "SSH_MINE")}


# The first replaces the fork server, and the second reaches the one that is running.
@pytest.mark.parametrize("name", [pytest.param("MINE", marks=pytest.mark.slow), "SSH_MINE"])
def test_the_ranks_see_a_variable_as_it_now_is(monkeypatch, name):
    def seen():
        return train(PLAIN.but(hooks=[watch_variables])).watched[name].iloc[0]

    monkeypatch.setenv(name, "1")
    assert seen() == 1
    monkeypatch.setenv(name, "2")
    assert seen() == 2
    monkeypatch.delenv(name)
    assert seen() == 0


def test_a_command_says_that_it_used_the_store_and_can_skip_it(tmp_path, monkeypatch):
    monkeypatch.setenv(reuse.FRESH, "0")
    (tmp_path / "ds.json").write_text(json.dumps(CONFIG))

    def check(*more):
        ran = CliRunner().invoke(app, ["check", str(tmp_path / "ds.json"), "--steps=3", "--ranks=1", *more])
        assert ran.exit_code == 0, ran.output
        return ran.stdout

    assert "store" not in check()
    assert "Note: From the store: the runs behind this answer. --fresh" in check()
    assert json.loads(check("--json"))["notes"][-1].startswith("From the store")
    assert "store" not in check("--fresh")


@pytest.mark.parametrize("command", ["check", "bisect", "sweep", "memory", "report", "releases"])
def test_each_command_that_runs_things_can_skip_the_store(command):
    assert "--fresh" in CliRunner().invoke(app, [command, "--help"]).stdout


def test_a_finding_says_so_if_a_run_that_it_does_not_list_came_from_the_store():
    @reuse.as_one_call
    def ask():
        train(PLAIN.but(seed=103))
        return Finding("Is it?", "agrees", "It is.")

    assert ask().notes == []
    assert ask().notes == [PARTLY_FROM_STORE]


STUDY = """
from dsrepro import Run, Study, train
study = Study(1, "Stored")
run = Run(config={"train_batch_size": 8}, engine="pytorch", steps=2, device="cpu", seed=104)
train(run)
study.experiment("Again", train({"arm": run}))
study.conclude("not_reproduced", "Nothing.", next_action="")
"""


@pytest.mark.slow
def test_a_report_says_that_it_used_runs_of_an_earlier_one(tmp_path):
    notebook = write_notebook(tmp_path / "1_stored.ipynb", STUDY)

    def where_it_is_said(*more):
        ran = dsrepro("report", notebook, *more, cwd=tmp_path)
        assert ran.returncode == 0, ran.stderr
        folder = tmp_path / "reports/1_stored"
        texts = {name: (folder / name).read_text() for name in ("report.html", "summary.md", "result.json")}
        texts |= {"terminal": ran.stderr, "first screen": texts["summary.md"].partition("<details>")[0]}
        return {name for name, text in texts.items() if "From the store" in text}

    assert where_it_is_said() == set()
    assert where_it_is_said() == {"report.html", "summary.md", "result.json", "terminal"}
    assert where_it_is_said("--fresh") == set()


@pytest.mark.slow
def test_a_workload_edited_in_a_cell_gives_the_new_result_in_the_same_kernel(tmp_path):
    show = "record = train(run); print(record.steps['loss'].iloc[0], record.from_store)"
    helper = "class Scale:\n    def of(self):\n        return {} * FACTOR\n"
    in_cell = WORKLOAD.format(extra="", value="Scale().of() + {}")
    in_file = f"%%writefile {tmp_path}/mine.py\n" + WORKLOAD.format(extra="", value="{}")
    cells = [
        "from dsrepro import Run, train\nFACTOR = 1",
        helper.format(10),
        in_cell.format(1),
        "run = Run(workload=constant, engine='pytorch', device='cpu', config={'train_batch_size': 4})",
        *(show, show),
        *(in_cell.format(2), show),
        *(helper.format(20), show),
        *("FACTOR = 2", show),
        *(in_file.format(7), f"run = run.but(workload='{tmp_path}/mine.py:constant')", show),
        *(in_file.format(8), show),
    ]
    notebook = read_notebook(write_notebook(tmp_path / "edits.ipynb", *cells))
    executed, failure = execute(notebook, {}, tmp_path / "executed.ipynb", Kernel())
    assert failure is None
    printed = [
        "".join(out["text"] for out in cell.outputs).strip() for cell in executed.cells if cell.source == show
    ]
    assert printed == [
        "11.0 False",
        "11.0 False",
        "12.0 False",
        "22.0 False",
        "42.0 False",
        "7.0 False",
        "8.0 False",
    ]


def test_what_cannot_reach_the_ranks_is_named():
    lock = object()

    def hook(training):
        return lock

    with pytest.raises(BadInput, match="'lock' is a"):
        train(PLAIN.but(hooks=[hook]))
    with pytest.raises(BadInput, match="made with def"):
        train(PLAIN.but(hooks=[lambda training: None]))


def test_the_packages_are_looked_at_once_in_a_call_and_anew_after_it_or_a_users_judge(tmp_path, monkeypatch):
    def packages_after_installing(name):
        (tmp_path / f"{name}-1.dist-info").mkdir()
        return environment.find("cpu").identity["packages"]

    monkeypatch.syspath_prepend(tmp_path)
    with reuse.one_call():
        first = packages_after_installing("a")
        assert packages_after_installing("b") == first
        with per_call.forgetting():
            in_judge = packages_after_installing("c")
        after_judge = packages_after_installing("d")
    assert len({first, in_judge, after_judge, packages_after_installing("e")}) == 4
