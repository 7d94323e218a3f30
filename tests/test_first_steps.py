"""What a newcomer meets first: the names that Tab lists, a record's last values, and the terminal."""

import inspect
import json
import math
import re
from dataclasses import fields, replace
from pathlib import Path

import pandas as pd
import pytest

import dsrepro
from dsrepro import Arms, BadInput, Finding, Record, Run, compare, new_notebook, stored
from dsrepro.display import terminal
from dsrepro.values.finding import Located
from support import CONFIG
from support import dsrepro as command

TESTS = Path(__file__).parent
(RECORD,) = stored(TESTS / "formats/run_1.json")


@pytest.mark.parametrize("name", dsrepro.__all__)
def test_each_public_name_is_explained(name):
    explanation = inspect.getdoc(getattr(dsrepro, name))
    # A dataclass with no docstring gets its signature as one.
    assert explanation
    assert not explanation.startswith(f"{name}(")


@pytest.mark.parametrize(
    ("value", "internal"),
    [
        (RECORD.run, "abilities"),
        (RECORD, "raw"),
        (Arms({"one": [RECORD]}), "computed"),
        (Finding("?", "agrees", ""), "text_figure"),
    ],
    ids=["Run", "Record", "Arms", "Finding"],
)
def test_tab_lists_only_names_that_exist_and_are_explained(value, internal):
    assert set(dir(value)) == set(value.__custom_documentations__)
    assert [name for name in dir(value) if not hasattr(value, name)] == []
    assert hasattr(value, internal)
    assert internal not in dir(value)


def test_tab_lists_what_the_manual_shows():
    manual = (TESTS.parent / "docs/api.md").read_text()
    for kind in (Record, Arms, Finding):
        row = next(line for line in manual.splitlines() if line.startswith(f"| `{kind.__name__}` |"))
        has = re.sub(r" \(.*?\)", "", row.split("|")[2])
        assert set(re.findall(r"`(\w+)[`(]", has)) <= set(dir(kind))
    assert {each.name for each in fields(Run)} <= set(dir(Run))
    assert {"where", "verdict"} <= set(dir(Located))


def test_a_records_last_value_is_given_or_refused_with_its_splits():
    assert RECORD.final("loss") == RECORD.evaluations["loss"].iloc[-1]
    assert RECORD.final("loss", "training") == RECORD.steps["loss"].iloc[-1]
    for split in ("train", "test"):
        with pytest.raises(BadInput, match="It has one on: 'evaluation', 'training'"):
            RECORD.final("loss", split)
    with pytest.raises(BadInput, match="Did you mean 'accuracy'"):
        RECORD.final("acuracy")
    assert math.isnan(replace(RECORD, status="crashed", raw=[]).final("loss"))


def test_a_watched_record_has_only_its_training_split():
    (record,) = compare(TESTS / "formats/recording_2").records
    assert record.final("loss", "training") == record.steps["loss"].iloc[-1]
    with pytest.raises(BadInput, match="It has one on: 'training'"):
        record.final("loss")


def test_a_new_notebook_goes_beside_the_others_from_inside_their_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    new_notebook(1)
    monkeypatch.chdir("notebooks")
    assert new_notebook(2) == Path("2_investigation.ipynb")
    with pytest.raises(BadInput, match="already has a notebook"):
        new_notebook(1)


def test_an_empty_table_is_not_printed():
    finding = Finding("?", "agrees", "All is well.", table=pd.DataFrame(columns=["step", "loss"]))
    assert terminal.as_text(finding) == "agrees: All is well."


def test_check_into_a_file_prints_no_progress(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    ran = command("check", "config.json", "--steps", 2, "--device", "cpu", "--fresh", cwd=tmp_path)
    assert (ran.returncode, ran.stderr) == (0, "")
    assert not re.search(r" of \d+ runs|Empty DataFrame", ran.stdout)
