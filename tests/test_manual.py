"""The manual's recipes, taken from their pages and run as they are written."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from dsrepro import compare, own_release
from support import dsrepro, result_in, write_notebook

DOCS = Path(__file__).parents[1] / "docs"
pytestmark = pytest.mark.slow


def blocks_under(page, heading):
    section = (DOCS / page).read_text().partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return re.findall(r"^```\w+\n(.*?)^```$", section, re.DOTALL | re.MULTILINE)


def test_a_trainer_script_runs_under_zero_3_on_a_cpu(tmp_path):
    script, config, command = blocks_under("watching.md", "Your Trainer script under ZeRO-3, on a CPU")
    (tmp_path / "train.py").write_text(script)
    (tmp_path / "zero3.json").write_text(config)
    variables = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    ran = subprocess.run(
        ["sh", "-c", command], cwd=tmp_path, env=variables, capture_output=True, text=True, check=False
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert "\nagrees: " in ran.stdout
    assert "Empty DataFrame" not in ran.stdout

    found = compare(tmp_path / "z3")
    record = found.records[0]
    assert (record.run.engine, record.settings["ranks"], len(record.steps)) == ("deepspeed", 2, 6)
    assert record.settings["ZeRO stage"] == 3
    passed = {check.name for check in found.checks if check.result == "passed"}
    assert passed >= {"gradient", "update", "saving", "ending"}


def test_a_notebook_takes_its_sentences_from_a_file(tmp_path):
    cell, sentences, ending = blocks_under("notebooks.md", "A notebook of your own")
    start = "\n".join(cell.splitlines()[:-3])
    write_notebook(tmp_path / "notebooks/1234_mine.ipynb", f"{start}\n{ending}")
    (tmp_path / "data").mkdir()
    (tmp_path / "data/1234.toml").write_text(sentences)
    ran = dsrepro("report", 1234, cwd=tmp_path / "notebooks")
    assert ran.returncode == 0, ran.stdout + ran.stderr
    result = result_in(tmp_path / "reports/1234_mine")
    assert (result["verdict"], result["next_action"]) == ("reproduced", f"Upgrade to {own_release()}.")
    assert result["headline"].startswith("On 0.18.2, only the last micro-batch counts")
    assert result["limits"][:2] == ["24 steps were run.", "A later fault would be missed."]


def test_the_first_investigation_prints_what_its_page_shows(tmp_path):
    page = (DOCS / "first-investigation.md").read_text()
    files = {"json": "ds_config.json", "markdown": "thread.md"}
    shown = []
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```$", page, re.DOTALL | re.MULTILINE):
        if language in files:
            (tmp_path / files[language]).write_text(block)
        elif language == "sh":
            ran = dsrepro(*block.split()[1:], cwd=tmp_path)
        elif language == "text":
            # The page shortens lines with an ellipsis.
            shown += [(part.strip(), ran.stdout) for line in block.splitlines() for part in line.split("...")]
    assert len(shown) > 10
    assert [part for part, printed in shown if part not in printed] == []
    assert {"summary.md", "report.html", "repro.py"} <= {
        file.name for file in tmp_path.glob("reports/triage/*")
    }
