"""What people do in JupyterLab, in a real browser."""

import json
import shutil
import sys
from pathlib import Path

import nbformat
import pytest

import dsrepro
import lab
from support import CONFIG, FILES, result_in

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("lab")]
RUN_ALL_WITH_THE_APPLICATION_HIDDEN = """async () => {
    const app = window.jupyterapp;
    window.jupyterapp = undefined;
    await app.commands.execute("notebook:run-all-cells");
    await new Promise(resolve => setTimeout(resolve, 1000));
    window.jupyterapp = app;
}"""
AWKWARD = 'Our wombat cluster says """ and \\N{x} in C:\\new, <b>bold</b> <script>.\n'


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    root = tmp_path_factory.mktemp("lab")
    shutil.copytree(lab.REPOSITORY / "notebooks", root / "notebooks")
    return root


@pytest.fixture(scope="module")
def open_in_lab(home, chromium, tmp_path_factory):
    with (
        lab.server(home, tmp_path_factory.mktemp("jupyter")) as address,
        lab.in_browser(address, chromium) as browser,
    ):
        yield lambda name: browser.opened(f"notebooks/{name}.ipynb")


def write(home, name, *sources, tags=None):
    """`tags` gives a cell's tag by its position."""
    cells = [nbformat.v4.new_code_cell(source) for source in sources]
    for position, tag in (tags or {}).items():
        cells[position].metadata["tags"] = [tag]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), home / f"notebooks/{name}.ipynb")
    return name


def paste(page, text):
    page.get_by_placeholder("Paste the thread here.").fill(text)
    page.get_by_text(f"{len(text)} characters will be read").wait_for()


def test_parameters_edited_in_the_cell_are_refused_as_on_the_command_line(open_in_lab):
    stage = "zero_stage: Annotated[int, Field(ge=0, le=3)] = 2"
    edits = [
        (stage, stage.replace("= 2", '= "3"'), "zero_stage cannot be '3'"),
        (
            stage,
            stage.replace("= 2", "= 4"),
            "zero_stage cannot be 4. Input should be less than or equal to 3",
        ),
        (stage, "zero_stage = -1", "zero_stage cannot be -1"),
        (
            '"full"] = "quick"',
            '"full"] = "Full"',
            "profile cannot be 'Full'. Input should be 'quick' or 'full'",
        ),
    ]
    with open_in_lab("_template") as notebook:
        # With its type overwritten before it was ever run, and saved so.
        notebook.edit(stage, 'zero_stage = "3"')
        notebook.save()
        notebook.run_all()
        assert "BadInput: The parameter zero_stage cannot be '3'" in notebook.errors()[0]
        notebook.edit('zero_stage = "3"', stage)
        for right, wrong, refusal in edits:
            notebook.edit(right, wrong)
            notebook.run_all()
            assert f"BadInput: The parameter {refusal}" in notebook.errors()[0]
            notebook.edit(wrong, right)


def test_a_report_follows_its_parameters(home, open_in_lab):
    name = write(
        home,
        "4_sizes",
        "from dsrepro import BadInput, Study, check_parameters",
        "size: int = 2",
        "check_parameters()",
        "if size > 9:\n    raise BadInput('That is too large.')",
        "study = Study(4, 'Sizes')\nmeasured = 10 * size\nprint('measured', measured)",
        "study.claim('Is it large?', True, yes=f'It is {measured}.')",
        "study.conclude(limits=[f'The size was {size}.'])",
        "print('a cell below the verdict')",
        tags={1: "parameters", 3: "plan"},
    )
    folder = home / "reports" / name
    with open_in_lab(name) as notebook:
        notebook.run_all()
        assert "It is 20." in notebook.verdict()

        # A wrong value stops Run All, whether its type, the plan or Python itself refuses it.
        for wrong, refusal in [('"3"', "cannot be '3'"), ("10", "too large"), ("three", "NameError")]:
            notebook.edit("size: int = 2", f"size: int = {wrong}")
            notebook.run_all()
            assert refusal in notebook.errors()[0]
            # This is how a cell of Run All arrives if the kernel has refused before the browser sends it.
            notebook.run_cell("measured = ")
            assert notebook.errors()[-1].startswith("NotRun: The parameters were refused")
            assert [each for each in notebook.outputs() if "ename" not in each] == []
            notebook.edit(f"size: int = {wrong}", "size: int = 2")
        notebook.run_all()

        # An edit that was never run changes nothing, and one that only some cells have seen is refused.
        notebook.edit("size: int = 2", "size: int = 3")
        notebook.run_cell("study.conclude")
        assert result_in(folder)["provenance"]["parameters"] == {"size": 2}
        for cell in ("size: int", "check_parameters()", "if size", "measured = "):
            notebook.run_cell(cell)
            notebook.run_cell("study.conclude")
            assert notebook.verdict() is None
            assert notebook.errors()[-1].startswith(("BadInput: No verdict", "BadInput: No claim"))
        result = result_in(folder)
        assert (result["provenance"]["parameters"], result["limits"]) == ({"size": 2}, ["The size was 2."])

        # Tabs that are open show the new report.
        notebook.do("docmanager:open", path=f"reports/{name}/summary.md")
        notebook.do("docmanager:open", path=f"reports/{name}/report.html")
        notebook.viewer("It is 20.")
        notebook.open(f"notebooks/{name}.ipynb")
        notebook.run_all()
        assert result_in(folder)["provenance"]["parameters"] == {"size": 3}
        notebook.do("docmanager:open", path=f"reports/{name}/summary.md")
        notebook.page.locator(".jp-FileEditor:visible").get_by_text("It is 30.").first.wait_for(
            timeout=60_000
        )
        notebook.do("docmanager:open", path=f"reports/{name}/report.html")
        notebook.viewer("It is 30.")

        # A JupyterLab that `make lab` did not start keeps its application from the page.
        notebook.open(f"notebooks/{name}.ipynb")
        notebook.edit("size: int = 3", "size: int = 4")
        notebook.page.evaluate(RUN_ALL_WITH_THE_APPLICATION_HIDDEN)
        notebook.do("docmanager:open", path=f"reports/{name}/report.html")
        notebook.viewer("It is 40.")


def test_tab_lists_the_public_names_and_shift_tab_explains_them(home, open_in_lab):
    stored = lab.REPOSITORY / "tests/formats/run_1.json"
    start = "import dsrepro\nfrom dsrepro import Run\n"
    start += f"record = dsrepro.stored({str(stored)!r})[0]\nrun = record.run"
    with open_in_lab(write(home, "names", start, "record.final('loss', 'train')")) as notebook:
        notebook.run_all()
        assert notebook.errors()[0].endswith("It has one on: 'evaluation', 'training'.")
        assert notebook.offered("dsrepro.") == set(dsrepro.__all__)
        assert notebook.offered("Run.") - {"mro"} == notebook.offered("run.") == set(dir(dsrepro.Run))
        assert notebook.offered("record.") == set(dir(dsrepro.Record))
        assert "ranks: The number of processes" in notebook.explanation("Run(")
        assert "The number of processes" in notebook.explanation("run.ranks")
        assert "A row for each optimizer step" in notebook.explanation("record.steps")
        assert "Gathers what a notebook tests" in notebook.explanation("dsrepro.Study")


def test_no_verdict_outlives_an_error(home, open_in_lab):
    name = write(
        home,
        "1_claims",
        "from dsrepro import Study\nstudy = Study(1, 'Claims')",
        "gap = 2",
        "study.claim(f'Is {gap} large?', gap > 1, yes=f'The gap is {gap}.', no='There is no gap.')",
        "study.conclude()",
    )
    with open_in_lab(name) as notebook:
        notebook.run_all()
        assert "Reproduced." in notebook.verdict()

        notebook.edit("gap = 2", "gap = 1 / 0")
        notebook.run_all()
        assert notebook.verdict() is None
        notebook.run_cell("study.claim")
        notebook.run_cell("study.conclude")
        assert notebook.verdict() is None, "the earlier run's variables are still there"
        assert "No verdict, as a cell ended in an error (ZeroDivisionError" in notebook.errors()[-1]

        notebook.edit("gap = 1 / 0", "gap = 0")
        for cell in ("gap = 0", "study.claim", "study.conclude"):
            notebook.run_cell(cell)
        assert "Not reproduced. There is no gap." in notebook.verdict(), "the cell's earlier claim is gone"

        notebook.edit("gap = 0", "gap = missing")
        notebook.run_cell("gap = missing")
        assert notebook.verdict() is None
        assert "No verdict: a cell that it rested on" in notebook.page.inner_text(".jp-Notebook")


def test_the_command_is_on_the_path_and_writes_beside_the_notebooks_folder(home, open_in_lab):
    claim = (
        "from dsrepro import Study\nstudy = Study(2, 'Two')\nstudy.claim('Is it?', True)\nstudy.conclude()"
    )
    write(home, "2_small", claim)
    with open_in_lab(
        write(home, "shell", "!which dsrepro", "!dsrepro report 2", "!dsrepro new 3")
    ) as notebook:
        notebook.run_all()
        assert notebook.outputs()[0]["text"].strip() == str(Path(sys.prefix, "bin/dsrepro"))
    assert {path.name for path in (home / "reports/2_small").iterdir()} == FILES
    assert (home / "notebooks/3_investigation.ipynb").exists()
    assert not (home / "notebooks/reports").exists()


def test_triage_goes_from_pasted_text_to_files_that_open(home, open_in_lab):
    config = json.dumps(CONFIG | {"fp16": {"enabled": False}}, indent=1)
    thread = f"{AWKWARD}{config}\ndeepspeed info ........ 0.18.2, unknown, unknown\n"
    with open_in_lab("triage") as notebook:
        notebook.edit("steps: PositiveInt | None = None", "steps = 4")
        notebook.edit('"cuda"] = "auto"', '"cuda"] = "cpu"')
        notebook.run_all()
        paste(notebook.page, thread)
        notebook.run_all()
        assert notebook.errors() == []
        assert "Reproduced. Upgrade to" in notebook.verdict()
        assert "DeepSpeed 0.18.2" in notebook.verdict()
        assert "does not state" not in notebook.verdict()
        shown = json.dumps(notebook.outputs())
        assert "gradient_accumulation_steps" in shown, "the values that were read"
        assert "train_batch_size is scaled" not in shown

        folder = home / "reports/triage"
        assert {path.name for path in folder.iterdir()} == FILES - {"executed.ipynb"} | {"repro.py"}
        assert not (home / "notebooks/reports").exists()
        assert "-p steps=4" in result_in(folder)["provenance"]["command"]
        assert "-p thread=FILE" in result_in(folder)["provenance"]["command"]
        assert [path.name for path in folder.iterdir() if b"wombat" in path.read_bytes()] == []

        notebook.save()
        assert "wombat" not in (home / "notebooks/triage.ipynb").read_text()
        notebook.load()
        notebook.open("notebooks/triage.ipynb")
        assert "<progress" not in json.dumps(notebook.outputs())
        assert "Reproduced." in notebook.verdict()

        notebook.page.get_by_role("link", name="report.html").click()
        report = notebook.viewer("Contents")
        report.get_by_role("link", name="To repeat").click()
        assert report.locator("#repeat:target").count() == 1

        notebook.do("docmanager:open", path="reports/index.html")
        notebook.viewer("Reports").get_by_role("link", name="Does the pasted config").click()
        notebook.viewer("How it was tested")


def test_the_box_keeps_its_text_and_each_thread_keeps_its_report(home, open_in_lab):
    shutil.copy(lab.REPOSITORY / "notebooks/triage.ipynb", home / "notebooks/mine.ipynb")
    folder = home / "reports/mine"
    thread = f"{AWKWARD}It is slow."
    with open_in_lab("mine") as notebook:
        page = notebook.page
        notebook.run_all()
        assert notebook.errors()[0].startswith("BadInput: Paste the thread into the box above")

        paste(page, thread)
        notebook.restart_kernel()
        notebook.run_all()
        assert "Is the pasted set-up slower?" in notebook.verdict()
        assert page.get_by_placeholder("Paste the thread here.").input_value() == thread
        first = {path.name: path.read_bytes() for path in folder.iterdir()}

        # This is how PowerShell saves text.
        upload = {"name": "<b>2.md", "mimeType": "", "buffer": "It hangs".encode("utf-16")}
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Or upload a file").click()
        chooser.value.set_files(upload)
        page.get_by_text("<b>2.md (18 bytes) will be read").wait_for()
        notebook.run_all()
        assert "Does the pasted set-up hang?" in notebook.verdict()
        assert result_in(folder)["topic"]["name"] == "<b>2.md"
        (earlier,) = folder.parent.glob("mine--*")
        assert {path.name: path.read_bytes() for path in earlier.iterdir()} == first

        page.get_by_role("button", name="Remove the file").click()
        page.get_by_text(f"{len(thread)} characters will be read").wait_for()


def test_only_going_to_a_report_is_let_through_without_a_referer(home, open_in_lab):
    (home / "reports/3_page").mkdir(parents=True)
    for name in ("report.html", "result.json"):
        (home / "reports/3_page" / name).write_text("1")
    with open_in_lab(write(home, "empty", "")) as notebook:
        files = notebook.page.url.partition("/lab")[0] + "/files/reports/3_page"
        assert notebook.page.request.get(f"{files}/report.html").status == 403
        tab = notebook.page.context.new_page()
        assert [tab.goto(f"{files}/{name}").status for name in ("report.html", "result.json")] == [200, 403]
        stranger = notebook.page.context.browser.new_page()
        stranger.goto(f"{files}/report.html")
        assert "/login" in stranger.url
