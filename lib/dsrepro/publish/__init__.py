"""Turns a notebook's result into a report: runs the notebook, and writes HTML and Markdown.

A notebook ends with `Study.conclude`, which displays a `Result` as JSON in its cell's output (see
studies/study.py). Nothing here judges or changes it. `dsrepro report` then takes these steps, and build.py,
which leads them, is the file to open first:

    1. catalog.py      Finds the notebooks. Any `notebooks/NUMBER_*.ipynb` is one, with nothing to register.
    2. parameters.py   Checks the `-p` values against each notebook's `parameters` cell.
    3. up_to_date.py   Skips a report whose inputs have not changed. Only a notebook that is listed in
                       `data/offline.json` is ever skipped.
    4. kernels.py      Gives each notebook a kernel, and runs several at once.
    5. one_report.py   Runs one notebook, and takes the result (result.py) out of its outputs.
    6. folder.py       Writes `reports/NOTEBOOK/`:
                           report.html      from pages.py and templates/
                           summary.md       the comment to post, from summary.py
                           summary.png, result.json, executed.ipynb, and the notebook's attachments
    7. index.py        Writes `reports/index.html`, which lists a report under the `symptoms` in its
                       `data/NUMBER.json`.

In JupyterLab the notebook is already running, so `studies.cells.show` takes only the last two steps.

repeating.py words how to make a report again. workspace.py and topics.py keep a new report from destroying
earlier work. lab_files.py lets JupyterLab follow the index's links.
"""
