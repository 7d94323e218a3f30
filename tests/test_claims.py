"""From a notebook's claims to its verdict, its first screen and the comment to post."""

import json
from pathlib import Path

import pytest

from dsrepro import BadInput, Finding, Study, changed_lines, plots, train
from dsrepro.publish import summary
from dsrepro.publish.index import index_page
from dsrepro.publish.parameters import STAND_IN, TYPES_METADATA_KEY, declared, leave_out_pasted, read_notebook
from dsrepro.system.wording import estimate, rounded
from dsrepro.values.finding import Cause, resemblance
from dsrepro.values.release_name import TRACKER
from support import PLAIN, assert_can_be_posted, word_counts

REPOSITORY = Path(__file__).parents[1]
NOTEBOOKS = sorted((REPOSITORY / "notebooks").glob("*.ipynb"))
OUT_OF_REACH = "out of reach"


@pytest.fixture
def conclude(monkeypatch):
    """Gives the result that a notebook would be handed."""

    def conclude(study, **named):
        shown = []
        monkeypatch.setattr("dsrepro.studies.study.show", lambda result, findings: shown.append(result))
        study.conclude(**named)
        shown[0]["provenance"]["command"] = "dsrepro report 1"
        return shown[0]

    return conclude


@pytest.mark.parametrize(
    ("claims", "verdict"),
    [
        ([True, True], "reproduced"),
        ([True, False], "partly_reproduced"),
        ([True, None], "partly_reproduced"),
        ([True, OUT_OF_REACH], "partly_reproduced"),
        ([False, False], "not_reproduced"),
        ([False, OUT_OF_REACH], "not_reproduced"),
        ([False, None], "cannot_test"),
        ([OUT_OF_REACH], "cannot_test"),
    ],
)
def test_the_verdict_follows_from_the_claims(conclude, claims, verdict):
    study = Study(1, "A title")
    for number, holds in enumerate(claims):
        study.claim(
            f"Claim {number}?", bool(holds) if holds is not None else None, out_of_reach=holds is OUT_OF_REACH
        )
    study.ask("Is something else well?", "It is not.", False)
    assert conclude(study)["verdict"] == verdict


def test_each_claim_gives_its_sentence_its_row_and_its_answer(conclude):
    study = Study(1, "A title")
    study.ask("Which release fixed it?", "By bisection.", "0.13.3")
    study.claim("Is it worse?", True, "It is.", reported="yes", measured="7%", yes="Worse.", no="No worse.")
    study.claim("Is it slower?", False, "It is not.", yes="Slower.", no="No slower.")
    study.advise("Upgrade. Then tell us.")
    result = conclude(study)
    assert result["headline"] == "Worse. No slower."
    assert result["table"]["rows"] == [["Is it worse?", "yes", "Yes: 7%"], ["Is it slower?", "", "No"]]
    assert [each["answer"] for each in result["findings"]] == ["Yes", "No", "0.13.3"]
    assert "**Partly reproduced. Upgrade.** Worse. No slower." in summary.markdown(result)


def test_a_study_needs_a_claim_that_holds_or_does_not(conclude):
    with pytest.raises(BadInput, match="No claim was stated"):
        conclude(Study(1, "A title"))
    with pytest.raises(BadInput, match="not 'differs'"):
        Study(1, "A title").claim("Is it worse?", "differs")


def test_a_long_headline_is_folded_and_nothing_is_lost(conclude):
    study = Study(1, "A title")
    sentences = [f"Sentence {number} has exactly seven words here." for number in range(90)]
    study.claim("Is it so?", True, yes=" ".join(sentences[:60]))
    study.advise(" ".join(sentences[60:75]))
    study.warn(" ".join(sentences[75:]))
    comment = summary.markdown(conclude(study, figure=plots.bars({"a": 1, "b": -2}, "x", "A caption.")))
    assert_can_be_posted(comment)
    assert word_counts(comment)[0] > 130
    assert [each for each in sentences if comment.count(each) != 1] == []
    assert "█│" in comment, "the figure is drawn in text too"


def test_a_summary_fits_a_comment_with_every_fold_closed(conclude):
    study = Study(1, "A title")
    study.claim("Is it so?", True)
    study.attach("repro.py", "x = 1\n" * 20_000, "A long script.")
    comment = summary.markdown(conclude(study))
    assert len(comment) < summary.COMMENT_LIMIT
    assert comment.count("<details>") == comment.count("</details>") > 0
    assert "Cut to fit" in comment


def test_a_cause_does_not_resemble_the_reports_own_thread(conclude):
    link = f"{TRACKER}/issues/966"
    cause = Cause("scale", "it scales", "It scales.", True, link, frozenset(), print)
    finding = Finding(
        "Is it right?", "differs", "No.", cause=f"It scales.{resemblance(link)}", causes=[cause]
    )
    for issue, resembles in ((966, False), (967, True)):
        study = Study(issue, "A title")
        study.claim("Is it wrong?", True, finding)
        assert ("resembles" in conclude(study)["findings"][0]["cause"]) == resembles


def test_a_section_that_does_not_apply_says_why_and_has_no_chart(conclude):
    study = Study(1, "A title", no_accuracy="The labels are random.")
    study.experiment("Training", train({"a": PLAIN.but(steps=2), "b": PLAIN.but(steps=2, seed=1)}))
    study.claim("Is it so?", False)
    loss, accuracy, timing = conclude(study)["comparisons"]
    assert [row[0] for row in loss["parts"][0]["rows"]] == ["a", "b"]
    assert (accuracy["remark"], accuracy["parts"]) == ("The labels are random.", [])
    assert ("too uneven to time" in timing["remark"], timing["parts"]) == (True, [])


def test_the_index_lists_issues_in_number_order(conclude, tmp_path):
    for name in ("triage", "1436_b", "966_a"):
        study = Study(1, f"On {name}")
        study.claim("Is it so?", True)
        (tmp_path / name).mkdir()
        (tmp_path / name / "result.json").write_text(json.dumps(conclude(study, label=f"Label {name}")))
    page = index_page(tmp_path)
    assert page.index("Label 966_a") < page.index("Label 1436_b") < page.index("Label triage")


@pytest.mark.parametrize(
    ("interval", "margin", "words"),
    [
        ((6.51, 7.6789, 8.84), 1, "+7.7% (+6.5 to +8.8)"),
        ((-3e-9, 2.46e-9, 8e-9), 1, "0.00% (0.00 to 0.00)"),
        ((-45.2, -31.4, -17.6), 3, "-31% (-45 to -18)"),
    ],
)
def test_numbers_have_the_digits_that_they_deserve(interval, margin, words):
    assert estimate(interval, "%", margin) == words
    assert (rounded(2.46e-5), rounded(20_091)) == ("0.000025", "20,000")


def test_changed_lines_are_read_from_the_releases():
    file = "runtime/zero/stage_1_and_2.py"
    assert changed_lines(file, "step", "0.18.3", "0.18.3").diff == ""
    assert "\n+ " in changed_lines(file, "independent_gradient_partition_epilogue", "0.18.2", "0.18.3").diff
    with pytest.raises(BadInput, match="has no file absent"):
        changed_lines("absent.py", "step", "0.18.2", "0.18.3")


def test_changed_lines_run_from_older_to_newer_in_whichever_order_they_are_asked_for():
    place = "runtime/zero/stage_1_and_2.py", "async_accumulate_grad_in_cpu_via_gpu"
    excerpt = changed_lines(*place, "0.19.0", "0.18.9", around=1)
    assert excerpt == changed_lines(*place, "0.18.9", "0.19.0", around=1)
    assert "from 0.18.9 to 0.19.0" in excerpt.title
    assert [" ".join(row.split()) for row in excerpt.diff.splitlines()] == [
        "accumulate_gradients()",
        "- else:",
        "- copy_gradients_to_cpu()",
        "+ copy_gradients_to_cpu()",
    ]


def test_pasted_text_is_left_out_of_the_executed_notebook():
    notebook = read_notebook(REPOSITORY / "notebooks/triage.ipynb")
    declarations = declared(notebook)
    (cell,) = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", [])]
    cell.source = cell.source.replace("= None", '= r"""my own\nwords"""', 1)
    notebook.metadata["papermill"] = {"parameters": {"thread": "my own\nwords", "steps": 4}}
    leave_out_pasted(notebook, declarations)
    assert "my own" not in json.dumps(notebook)
    assert notebook.metadata["papermill"]["parameters"] == {"thread": STAND_IN, "steps": 4}


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_has_short_cells_and_keeps_its_parameters_types(path):
    notebook = read_notebook(path)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert max(len(cell.source.splitlines()) for cell in code) <= 25
    assert not any(cell.outputs for cell in code)
    (kept,) = [
        cell.metadata[TYPES_METADATA_KEY] for cell in code if "parameters" in cell.metadata.get("tags", [])
    ]
    assert kept == {name: written for name, (_, written) in declared(notebook).items()}


@pytest.mark.parametrize(
    "path", [each for each in NOTEBOOKS if each.stem[0].isdigit()], ids=lambda path: path.stem
)
def test_a_committed_summary_can_be_posted(path):
    assert_can_be_posted((REPOSITORY / "reports" / path.stem / "summary.md").read_text())
