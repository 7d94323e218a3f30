"""What the notebooks that watch a script, or export a checkpoint, have in common."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from dsrepro import BadInput, WatchedScript, export_checkpoint, plots
from dsrepro.experiments.watched_script import flags_as_arguments
from dsrepro.system.errors import MachineFault

SCRIPT = r"""
import sys
from pathlib import Path

flags = dict(word.partition("=")[::2] for word in sys.argv[1:])
if "--fail" in flags:
    sys.exit("There is no such model.")
Path(flags["--table"]).write_text("step,size\n1," + flags["--size"])
"""


def test_flags_become_words_and_a_config_becomes_a_file(tmp_path):
    config = {"bf16": {"enabled": True}}
    flags = {"on": True, "off": False, "unset": None, "steps": 0, "one": 1, "model": "a b", "config": config}
    words = flags_as_arguments(flags, tmp_path)
    assert words == ["--on", "--steps=0", "--one=1", "--model=a b", f"--config={tmp_path / 'config.json'}"]
    assert json.loads((tmp_path / "config.json").read_text()) == config


@pytest.mark.slow
def test_a_label_names_its_latest_run_and_a_failure_is_quoted(tmp_path, monkeypatch):
    (tmp_path / "data/scripts").mkdir(parents=True)
    (tmp_path / "data/scripts/own.py").write_text(SCRIPT)
    monkeypatch.chdir(tmp_path)
    script = WatchedScript("own.py", 1, "cpu", writes_table=True)
    label = "on ../a/checkout: main"
    script.watch(label, {"size": 7})
    assert script.table(label).loc[1, "size"] == 7
    script.watch(label, {"fail": True})
    with pytest.raises(MachineFault, match=r"(?s)own\.py ended before .* no such model\.\s*$"):
        script.table(label)


def test_an_unknown_script_or_run_is_named():
    with pytest.raises(BadInput, match=r"no data/scripts/none\.py"):
        WatchedScript("none.py", 1, "cpu")
    with pytest.raises(BadInput, match="never run"):
        WatchedScript("finetune.py", 1, "cpu").compare("never run", "nor this")


def test_a_folder_that_cannot_be_exported_is_refused(tmp_path):
    with pytest.raises(BadInput, match=r"no zero_to_fp32\.py in"):
        export_checkpoint(tmp_path)
    Path(tmp_path, "zero_to_fp32.py").write_text("raise ValueError('Unable to find latest')")
    with pytest.raises(BadInput, match=r"cannot export .* Unable to find latest"):
        export_checkpoint(tmp_path)


def test_each_nan_gets_a_cross_and_the_limit_is_a_line():
    steps = [1, 2, 3]
    is_lost = pd.DataFrame({"fp16": pd.Series([True, False], steps[:2]), "fp32": pd.Series(False, steps)})
    chart = plots.overflows(is_lost, pd.Series([9e4, 4e3, 7e4], steps), 65504, "the limit", "")
    above, below = chart.figure.axes
    crosses = [np.asarray(line.get_xdata()).tolist() for line in above.lines if line.get_marker() == "X"]
    assert crosses == [[1], []]
    assert [list(line.get_ydata()) for line in below.lines] == [[9e4, 4e3, 7e4], [65504, 65504]]
    assert [" ".join(line.split()) for line in chart.text_figure.splitlines()[1:]] == [
        "fp16 x. NaN in 1 of 2",
        "fp32 ... NaN in 0 of 3",
        "over the limit ^.^ up to 90,000",
    ]
