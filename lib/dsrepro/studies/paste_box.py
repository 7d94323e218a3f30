"""How does the triage notebook get a thread in JupyterLab, without the text passing through Python's quotes?

One cell calls `show_paste_box`, whose widgets write each change to files in the cache (`_Draft`). A later
cell calls `given_or_pasted`, which returns the path of the file to read. So the text is never saved in the
notebook, and outlasts a restart of the kernel.
"""

import shutil
from pathlib import Path
from typing import Any

from dsrepro.experiments.triage.setup import refuse_link
from dsrepro.publish.parameters import STAND_IN
from dsrepro.studies.cells import open_notebook, report_as
from dsrepro.system import files
from dsrepro.system.cache import cache_folder
from dsrepro.system.errors import BadInput, blaming_the_machine
from dsrepro.system.files import written_whole
from dsrepro.system.wording import escape_unprintable, in_bytes

_WIDGET_VIEW_TYPE = "application/vnd.jupyter.widget-view+json"
# JupyterLab's server drops a larger message, and tells neither the browser nor the kernel why.
_UPLOAD_LABEL = "Or upload a file of up to 10 MB"


def show_paste_box(thread: str | None) -> None:
    """In JupyterLab, shows the box unless the parameter `thread` is set. Elsewhere it does nothing."""
    from IPython.display import display

    notebook = open_notebook()
    if thread is not None or notebook is None:
        return
    box = _Box(_Draft(notebook))
    view = {"version_major": 2, "version_minor": 0, "model_id": box.widget.model_id}
    # A widget's own text form holds its value, and would be saved in the notebook.
    display({_WIDGET_VIEW_TYPE: view, "text/plain": "Run all cells to get a box for the thread."}, raw=True)


def given_or_pasted(thread: str | None) -> str:
    """Gives the parameter `thread` if it is set, and otherwise a file with what the box holds."""
    if thread is not None:
        return thread
    notebook = open_notebook()
    if notebook is None:
        raise BadInput("Give the file that holds the thread: dsrepro report triage -p thread=FILE.")
    draft = _Draft(notebook)
    report_as("thread", STAND_IN)
    if draft.upload:
        return str(draft.upload)
    if not draft.text.strip():
        raise BadInput("Paste the thread into the box above, or upload its file. Then run all cells again.")
    refuse_link(draft.text)
    return str(draft.text_file)


class _Draft:
    """What was pasted and uploaded. It is kept in files, so that restarting the kernel loses nothing."""

    def __init__(self, notebook: Path) -> None:
        self._folder = cache_folder("pasted") / files.hash_of_value(str(notebook))[:16]
        # A report says that it read the file of this name.
        self.text_file = self._folder / "pasted text"
        self._uploads = self._folder / "upload"
        with blaming_the_machine(self._folder):
            self._folder.mkdir(mode=0o700, exist_ok=True)

    @property
    def text(self) -> str:
        return self.text_file.read_bytes().decode(errors="replace") if self.text_file.exists() else ""

    @property
    def upload(self) -> Path | None:
        return next(self._uploads.glob("*"), None)

    def keep_text(self, text: str) -> None:
        self._write(self.text_file, text.encode(errors="replace"))

    def keep_upload(self, name: str, content: bytes) -> None:
        self.drop_upload()
        self._write(self._uploads / Path(name).name, content)

    def drop_upload(self) -> None:
        shutil.rmtree(self._uploads, ignore_errors=True)

    def _write(self, path: Path, content: bytes) -> None:
        with blaming_the_machine(self._folder):
            path.parent.mkdir(exist_ok=True)
            # It is written outside the uploads' folder, where any file would be taken for the upload.
            staged = self._folder / "next"
            with written_whole(staged) as partial:
                partial.write_bytes(content)
            staged.replace(path)


class _Box:
    """The widgets, which write each change to the draft."""

    def __init__(self, draft: _Draft) -> None:
        import ipywidgets  # A machine that was set up from a pack has neither this nor JupyterLab.

        self._draft = draft
        wide = ipywidgets.Layout(width="98%")
        self._text = ipywidgets.Textarea(
            draft.text, placeholder="Paste the thread here.", rows=12, layout=wide
        )
        self._upload = ipywidgets.FileUpload(description=_UPLOAD_LABEL, layout={"width": "auto"})
        self._remove = ipywidgets.Button(description="Remove the file")
        self._status = ipywidgets.Label()
        self._text.observe(self._on_text, "value")
        self._upload.observe(self._on_upload, "value")
        self._remove.on_click(self._on_remove)
        buttons = ipywidgets.HBox([self._upload, self._remove, self._status])
        self.widget = ipywidgets.VBox([self._text, buttons])
        self._show_status()

    def _on_text(self, change: Any) -> None:
        self._draft.keep_text(change.new)
        self._show_status()

    def _on_upload(self, change: Any) -> None:
        for file in change.new:
            self._draft.keep_upload(file.name, bytes(file.content))
            # Otherwise the same file, chosen again, would be no change.
            self._upload.value = ()
        self._show_status()

    def _on_remove(self, button: Any) -> None:
        self._draft.drop_upload()
        self._show_status()

    def _show_status(self) -> None:
        """Says which will be read: an uploaded file takes the place of the text until it is removed."""
        upload = self._draft.upload
        self._text.disabled = upload is not None
        self._remove.disabled = upload is None
        if upload:
            size = in_bytes(upload.stat().st_size)
            self._status.value = f"{escape_unprintable(upload.name)} ({size}) will be read, and not the box."
        elif self._draft.text.strip():
            self._status.value = f"{len(self._draft.text):,} characters will be read."
        else:
            self._status.value = "For a larger file, set thread to its path."
