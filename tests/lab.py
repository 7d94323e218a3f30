"""JupyterLab as `make lab` starts it, in a real browser."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from chromium_page import new_page

REPOSITORY = Path(__file__).parents[1]
PATIENCE_MS = 300_000
NOTEBOOK = "jupyterapp.shell.currentWidget"
KERNEL = f"{NOTEBOOK}.sessionContext?.session?.kernel"
UNTIL_THE_KERNEL_RUNS_CODE = f"""async () => {{
    const kernel = {KERNEL};
    const ask = () => kernel.requestExecute({{code: "", silent: true}}).done;
    while ((await ask()).content.status === "aborted");
}}"""


@contextmanager
def server(root, private):
    """Gives its address, with the token. Nothing of ours is on the PATH that it starts with."""
    flags = [
        "--no-browser",
        f"--ServerApp.root_dir={root}",
        "--LabApp.news_url=",
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    folders = ("JUPYTER_RUNTIME_DIR", "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTERLAB_WORKSPACES_DIR")
    variables = {name: str(private / name) for name in folders} | {"PATH": os.defpath}
    command = ["make", "lab", f"VENV={sys.prefix}", "READY=Makefile.never", "--old-file=Makefile.never"]
    process = subprocess.Popen(
        [*command, f"LAB={' '.join(flags)}"],
        cwd=REPOSITORY,
        env=os.environ | variables,
        stdin=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        yield _address(process, private / "JUPYTER_RUNTIME_DIR")
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
        process.wait()


def _address(process, runtime):
    while process.poll() is None:
        with suppress(StopIteration, ValueError):
            told = json.loads(next(runtime.glob("jpserver-*.json")).read_text())
            return told["url"], told["token"]
        time.sleep(0.2)
    raise AssertionError("make lab ended")


@contextmanager
def in_browser(address, chromium):
    with new_page(chromium) as page:
        page.set_default_timeout(PATIENCE_MS)
        lab = Lab(page, *address)
        lab.load()
        yield lab


class Lab:
    def __init__(self, page, url, token):
        self.page, self._url, self._token = page, url, token

    def load(self):
        self.page.goto(f"{self._url}lab?token={self._token}&reset")
        self.page.wait_for_function("window.jupyterapp")
        self.page.evaluate("jupyterapp.restored.then(() => {})")

    @contextmanager
    def opened(self, path):
        """Loading JupyterLab takes longer than most tests, so they share the page and close their tabs."""
        self.open(path)
        try:
            yield self
        finally:
            self.page.evaluate("[...jupyterapp.shell.widgets('main')].forEach(tab => tab.dispose())")
            self.page.evaluate("jupyterapp.serviceManager.sessions.shutdownAll()")

    def open(self, path):
        self.do("docmanager:open", path=path)
        self.page.wait_for_function(
            f"path => {NOTEBOOK}?.context?.path === path && {KERNEL}?.status === 'idle'", arg=path
        )

    def restart_kernel(self):
        self.page.evaluate(f"{NOTEBOOK}.sessionContext.restartKernel()")
        self.page.wait_for_function(f"{KERNEL}?.status === 'idle'")

    def offered(self, code):
        """What Tab lists after this code."""
        ask = f"code => {KERNEL}.requestComplete({{code, cursor_pos: code.length}})"
        return {each.rpartition(".")[2] for each in self.page.evaluate(ask, code)["content"]["matches"]}

    def explanation(self, code):
        """What Shift-Tab shows after this code."""
        ask = f"code => {KERNEL}.requestInspect({{code, cursor_pos: code.length, detail_level: 0}})"
        return self.page.evaluate(ask, code)["content"]["data"]["text/plain"]

    def do(self, command, **arguments):
        self.page.evaluate(
            "([name, given]) => jupyterapp.commands.execute(name, given).then(() => {}, () => {})",
            [command, arguments],
        )

    def run_all(self):
        self._run("notebook:run-all-cells")

    def run_cell(self, words):
        self.page.evaluate(f"index => {{ {NOTEBOOK}.content.activeCellIndex = index }}", self._index(words))
        self._run("notebook:run-cell")

    def edit(self, old, new):
        index = self._index(old)
        self.page.evaluate(
            f"([index, source]) => {NOTEBOOK}.model.cells.get(index).sharedModel.setSource(source)",
            [index, "".join(self.cells()[index]["source"]).replace(old, new)],
        )

    def save(self):
        self.page.evaluate(f"{NOTEBOOK}.context.save()")

    def cells(self):
        return self.page.evaluate(f"{NOTEBOOK}.model.toJSON().cells")

    def outputs(self):
        return [output for cell in self.cells() for output in cell.get("outputs", [])]

    def errors(self):
        return [f"{each['ename']}: {each['evalue']}" for each in self.outputs() if "ename" in each]

    def verdict(self):
        """What a reader sees at the end of the notebook, or None."""
        self.page.evaluate(f"{NOTEBOOK}.content.scrollToItem({len(self.cells()) - 1})")
        self.page.wait_for_timeout(500)
        shown = self.page.locator(".dsrepro-verdict")
        assert shown.count() == sum("dsrepro-verdict" in json.dumps(each) for each in self.outputs())
        return shown.inner_text() if shown.count() else None

    def viewer(self, words):
        """The frame in which JupyterLab shows a page that holds these words."""
        frame = self.page.frame_locator(".jp-HTMLViewer:visible iframe")
        frame.get_by_text(words).first.wait_for(timeout=60_000)
        return frame

    def _run(self, command):
        self.do(command)
        # The command returns at the first error, while the kernel still aborts whatever it is sent.
        self.page.evaluate(UNTIL_THE_KERNEL_RUNS_CODE)

    def _index(self, words):
        return next(
            index
            for index, cell in enumerate(self.cells())
            if cell["cell_type"] == "code" and words in "".join(cell["source"])
        )
