"""What a released version stored must open whole. The samples in `formats/` are never edited."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import dsrepro
from dsrepro import BadInput, stored, train
from dsrepro.analysis.judge.verdict import judge
from dsrepro.publish import summary
from dsrepro.publish.index import index_page
from dsrepro.system.cache import cache_folder
from support import BASE, PLAIN

SAMPLES = Path(__file__).parent / "formats"


def test_a_stored_run_of_format_1_opens_whole():
    (record,) = stored(SAMPLES / "run_1.json")
    assert record.raw == json.loads((SAMPLES / "run_1.json").read_text())["results"][0]
    assert (record.run.engine, record.run.ranks, record.provenance["deepspeed"]) == ("deepspeed", 2, "0.20.3")
    assert record.steps["loss"].round(4).tolist() == [2.3135, 2.2996, 2.2796]
    assert judge(record).verdict == "agrees"


def test_the_recordings_in_stored_runs_of_format_1_are_judged_as_they_were():
    resumed = judge(stored(SAMPLES / "run_1_resumed.json")[0])
    assert resumed.verdict == "agrees"
    assert "in each of 3 compared updates" in resumed.summary
    assert (resumed.checks[0].name, resumed.checks[0].result) == ("loading", "passed")
    early = judge(stored(SAMPLES / "run_1_early_step.json")[0])
    assert (early.verdict, early.first_step, early.divergence.quantity) == ("differs", 1, "update")


def test_a_result_of_format_1_opens_whole(tmp_path):
    (tmp_path / "1_sample").mkdir()
    shutil.copy(SAMPLES / "result_1.json", tmp_path / "1_sample/result.json")
    result = json.loads((SAMPLES / "result_1.json").read_text())
    assert result["headline"] in index_page(tmp_path)
    assert summary.text(result["findings"][0]["summary"]) in summary.markdown(result)


def test_a_new_entry_has_every_key_of_format_1_and_opens_as_the_run_that_was_made():
    before = set(cache_folder("runs").iterdir())
    made = train(PLAIN.but(seed=31))
    (path,) = set(cache_folder("runs").iterdir()) - before
    old, new = (json.loads(each.read_text()) for each in (SAMPLES / "run_1.json", path))
    assert new["format"] == 2
    assert old.keys() <= new.keys()
    assert old["jobs"][0].keys() <= new["jobs"][0].keys()
    assert old["results"][0][0].keys() <= new["results"][0][0].keys()
    assert stored(path)[0].steps.equals(made.steps)
    assert stored(path)[0].run == made.run


def test_a_hollow_run_on_many_ranks_opens_as_it_was_asked_for(tmp_path):
    before = set(cache_folder("runs").iterdir())
    made = train(BASE.but(hollow=True, memory=True, ranks=512, gpu_gb=8, steps=1, time_limit=300))
    (path,) = set(cache_folder("runs").iterdir()) - before
    (record,) = stored(path)
    assert (record.run, record.summary()) == (made.run, made.summary())

    # Earlier versions kept only the job.
    entry = json.loads(path.read_text())
    del entry["runs"], entry["stored_at"]
    (tmp_path / "earlier.json").write_text(json.dumps(entry))
    run = stored(tmp_path / "earlier.json")[0].run
    assert (run.hollow, run.memory, run.ranks, run.gpu_gb) == (True, True, 512, 8)


def test_a_stored_run_keeps_its_files_and_an_interpreter_that_is_gone(tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "work.py").write_text("from dsrepro.workloads.mlp import mlp\ndef fn(folder): return mlp()\n")
    before = set(cache_folder("runs").iterdir())
    made = train(PLAIN.but(workload=f"{tmp_path}/work.py:fn", options={"folder": tmp_path / "folder"}))
    (path,) = set(cache_folder("runs").iterdir()) - before
    assert stored(path)[0].run == made.run

    entry = json.loads(path.read_text())
    entry["runs"][0]["python"] = str(tmp_path / "gone/bin/python")
    (tmp_path / "run.json").write_text(json.dumps(entry))
    assert stored(tmp_path / "run.json")[0].run.python == str(tmp_path / "gone/bin/python")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 3}, "later version"),
        ({"results": []}, "damaged"),
        ({"jobs": [{"new": 1}]}, "later version"),
    ],
)
def test_an_entry_that_cannot_be_opened_says_why(tmp_path, change, message):
    (tmp_path / "run.json").write_text(json.dumps(json.loads((SAMPLES / "run_1.json").read_text()) | change))
    with pytest.raises(BadInput, match=message):
        stored(tmp_path / "run.json")


def test_no_source_unpickles():
    sources = "".join(path.read_text() for path in Path(dsrepro.__file__).parent.rglob("*.py"))
    assert not re.search(r"import pickle|read_pickle|allow_pickle|joblib", sources)
    # DeepSpeed's exports and older models' weights have no other format.
    loads = re.findall(r"torch\.load\(.*", sources)
    assert loads
    assert all("weights_only=True" in load for load in loads)


def test_a_stored_run_is_judged_alike_under_any_hash_seed():
    code = (
        "import sys; from dsrepro import stored; from dsrepro.analysis.judge.assessment import assess; "
        "print(assess(stored(sys.argv[1])[0]).rows)"
    )
    command = [sys.executable, "-c", code, Path(__file__).with_name("formats") / "run_1_resumed.json"]
    printed = {subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "12"}
    assert len(printed) == 1
    assert b"optimizer state" in printed.pop()
