"""The command line: exit codes, output and bad input."""

import json
from pathlib import Path

import pytest

from dsrepro import BadInput, check
from dsrepro.publish.catalog import find_notebooks
from dsrepro.publish.parameters import declared, read_notebook, values_by_notebook
from support import CONFIG, dsrepro, stage


@pytest.mark.parametrize(
    ("run", "code", "verdict", "first_step"),
    [
        (stage(2), 0, "agrees", None),
        (stage(0, precision="bf16"), 1, "differs", 1),
        (stage(2).with_config({"optimizer.type": "Lion"}), 3, "cannot_test", None),
    ],
)
def test_check_prints_one_json_object_and_exits_by_its_verdict(tmp_path, run, code, verdict, first_step):
    (tmp_path / "config.json").write_text(json.dumps(run.full_config()))
    from_python = check(tmp_path / "config.json", device="cpu")
    ran = dsrepro("check", "config.json", "--json", "--device", "cpu", cwd=tmp_path)
    answer = json.loads(ran.stdout)
    assert (ran.returncode, answer["format"], answer["verdict"], answer["first_step"]) == (
        code,
        1,
        verdict,
        first_step,
    )
    assert (answer["summary"], answer["cause"]) == (from_python.summary, from_python.cause)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["report", "4551"], "Did you mean '4550'"),
        (["report", "4550", "-p", "sedes=3"], "Did you mean 'seeds'"),
        (["report", "-p", "seeds=many"], "seeds cannot be 'many'"),
        (["report", "-p", "seeds"], "KEY=VALUE"),
        (["report", "--profile", "slow"], "quick"),
        (["report", "-p", "batch=12"], "multiple of 8"),
        (["report", "2724", "-p", "batch=64"], "Use batch=60 or less"),
        (["check", "absent.json"], "Cannot read absent.json"),
        (["check", "config.json", "--ranks", "0"], "ranks must be"),
        (["check", "config.json", "--workload", "resnet50"], "Did you mean 'resnet'"),
        (["check", "config.json", "--release", "latest"], "neither a version"),
        (["bisect", "config.json", "--good", "0.18.2", "--bad", "0.18.2"], "two different ends"),
        (["report", "triage"], "-p thread=FILE"),
        (["new", "4550"], "already has a notebook"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_bad_input_exits_2_before_any_training(tmp_path, arguments, message):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    ran = dsrepro(*arguments, cwd=tmp_path)
    assert ran.returncode == 2
    assert message in ran.stderr
    assert "Traceback" not in ran.stderr
    assert "run 1 of" not in ran.stderr


def typed(name, text):
    (path,) = find_notebooks(["4550"])
    return values_by_notebook({name: text}, {path: declared(read_notebook(path))})[path][name]


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("fused_adam", "false", False),
        ("lr", "1e-2", 0.01),
        ("steps", "20", 20),
        ("rank_counts", "1,2", [1, 2]),
        ("rank_counts", "[4]", [4]),
        ("rank_counts", "2", [2]),
    ],
)
def test_parameters_arrive_with_their_type(name, text, value):
    assert repr(typed(name, text)) == repr(value)


@pytest.mark.parametrize(
    ("name", "text"), [("lr", "inf"), ("lr", "0,1"), ("steps", "2.5"), ("rank_counts", "1,x")]
)
def test_wrongly_typed_parameters_are_refused(name, text):
    with pytest.raises(BadInput, match=f"{name} cannot be"):
        typed(name, text)


def test_doctor_reports_versions_gpus_and_nvcc():
    ran = dsrepro("doctor")
    assert ran.returncode == 0, ran.stdout
    assert {"torch", "deepspeed", "GPUs", "nvcc", "cache"} <= {
        line.split()[0] for line in ran.stdout.splitlines()
    }


def test_notebooks_are_committed_without_outputs():
    paths = list((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
    assert len(paths) >= 7
    for path in paths:
        assert not any(
            cell.get("outputs") or cell.get("execution_count") for cell in read_notebook(path).cells
        )
