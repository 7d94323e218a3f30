"""Scanned forms for the `layoutlm` workload: FUNSD itself, or generated ones in its format.

`funsd` and `generated_forms` each give a folder with this layout. The generated forms need no network.

    training_data/ and testing_data/
        images/NAME.png         The page.
        annotations/NAME.json   {"form": [entity, ...]}, where an entity is a labelled run of words.
"""

import json
import random
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import TypedDict

from PIL import Image, ImageDraw

from dsrepro.downloads import fetch
from dsrepro.system import files
from dsrepro.system.cache import cache_folder, made_once
from dsrepro.system.errors import BadInput

# FUNSD is licensed for non-commercial use. Its authors publish no checksum, so the layout is checked.
FUNSD_URL = "https://guillaumejaume.github.io/FUNSD/dataset.zip"
_FORMS_IN_PART = {"training_data": 150, "testing_data": 50}
_MOST_UNPACKED_BYTES = 1_000_000_000
_PAGE_SIZE = (400, 520)
# Some words come under several labels, so that a model must also use where they are on the page.
_WORDS = {
    "header": ["annual", "order", "form", "report", "request", "summary", "invoice", "record"],
    "question": ["name", "date", "total", "city", "account", "number", "order", "code", "amount", "phone"],
    "answer": ["north", "red", "12", "340", "1998", "may", "total", "blue", "7", "number", "none", "paid"],
    "other": ["page", "of", "form", "7", "copy", "12", "draft"],
}


class _Word(TypedDict):
    text: str
    box: list[int]
    """Left, top, right and bottom, in pixels."""


class _Entity(TypedDict):
    id: int
    label: str
    text: str
    box: list[int]
    words: list[_Word]
    linking: list[list[int]]


def funsd(archive: str | Path | None = None) -> Path:
    """The unpacked data set, from its download or from your copy of the zip file or folder."""
    source = Path(archive).expanduser() if archive else fetch(FUNSD_URL, None)
    if source.is_dir():
        return _find_root(source, source)
    if not source.is_file():
        raise BadInput(f"There is no file or folder {source}.")
    unpacked = _made_once(f"funsd-{files.hash_of_file(source)[:12]}", lambda target: _unzip(source, target))
    return _find_root(unpacked, source)


def generated_forms() -> Path:
    """A folder of made-up forms in FUNSD's format, which are the same every time."""
    # The name holds the hash of this file, so that a change to the generator makes new forms.
    return _made_once(f"generated-{files.hash_of_file(Path(__file__))[:12]}", _generate)


def _made_once(name: str, make: Callable[[Path], None]) -> Path:
    return made_once(cache_folder("forms") / name, make)


def _unzip(archive: Path, target: Path) -> None:
    try:
        with zipfile.ZipFile(archive) as zipped:
            if sum(entry.file_size for entry in zipped.infolist()) > _MOST_UNPACKED_BYTES:
                raise BadInput(f"{archive} unpacks to more than the limit of {_MOST_UNPACKED_BYTES:,} bytes.")
            target.mkdir()
            members = [name for name in zipped.namelist() if not name.startswith("__MACOSX")]
            zipped.extractall(target, members)
    except (zipfile.BadZipFile, EOFError) as error:
        raise BadInput(
            f"{archive} is not a whole zip file ({error}). Delete it and fetch it again."
        ) from None


def _find_root(folder: Path, source: Path) -> Path:
    """The data set is in `folder` itself, or one level down. `source` is what the user gave."""
    needed = [Path(part, kind) for part in _FORMS_IN_PART for kind in ("annotations", "images")]
    for root in (folder, *sorted(folder.iterdir())):
        if all((root / subfolder).is_dir() for subfolder in needed):
            return root
    raise BadInput(f"{source} needs training_data and testing_data, each with annotations and images.")


def _generate(target: Path) -> None:
    generator = random.Random(0)
    for part, count in _FORMS_IN_PART.items():
        for kind in ("annotations", "images"):
            (target / part / kind).mkdir(parents=True)
        for number in range(count):
            page = Image.new("L", _PAGE_SIZE, 255)
            form = _draw_form(ImageDraw.Draw(page), generator)
            page.save(target / part / "images" / f"{number:03}.png")
            (target / part / "annotations" / f"{number:03}.json").write_text(json.dumps({"form": form}))


def _draw_form(pen: ImageDraw.ImageDraw, generator: random.Random) -> list[_Entity]:
    """Draws a header, rows of a question and its answer, and a footer. It returns their annotations."""
    # A row gives the label and the left edge of each of its entities.
    header_row = [("header", 140)]
    question_row = [("question", 20), ("answer", 210)]
    footer_row = [("other", 20)]
    question_rows = [question_row] * generator.randint(5, 10)
    form: list[_Entity] = []
    for row_number, row in enumerate([header_row, *question_rows, footer_row]):
        for label, left in row:
            texts = generator.choices(_WORDS[label], k=generator.randint(1, 3))
            words = _draw_words(pen, texts, left, top=20 + 40 * row_number)
            top_left = words[0]["box"][:2]
            bottom_right = words[-1]["box"][2:]
            box = [*top_left, *bottom_right]
            text = " ".join(texts)
            form.append(
                {"id": len(form), "label": label, "text": text, "box": box, "words": words, "linking": []}
            )
    return form


def _draw_words(pen: ImageDraw.ImageDraw, texts: list[str], left: int, top: int) -> list[_Word]:
    words: list[_Word] = []
    for position, text in enumerate(texts):
        start = left + 55 * position
        pen.text((start, top), text)
        words.append({"text": text, "box": [start, top, start + 6 * len(text), top + 12]})
    return words
