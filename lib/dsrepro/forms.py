"""Scanned forms for the `layoutlm` workload: FUNSD itself, or generated ones in its format."""

import json
import random
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from dsrepro.downloads import fetch
from dsrepro.system import files
from dsrepro.system.cache import cache_folder, made_once
from dsrepro.system.errors import BadInput

# FUNSD is licensed for non-commercial use. Its authors publish no checksum, so the layout is checked.
FUNSD_URL = "https://guillaumejaume.github.io/FUNSD/dataset.zip"
PARTS = {"training_data": 150, "testing_data": 50}
LARGEST_ARCHIVE = 1_000_000_000
_PAGE = (400, 520)
_WORDS = {
    "header": ["annual", "order", "form", "report", "request", "summary", "invoice", "record"],
    "question": ["name", "date", "total", "city", "account", "number", "order", "code", "amount", "phone"],
    "answer": ["north", "red", "12", "340", "1998", "may", "total", "blue", "7", "number", "none", "paid"],
    "other": ["page", "of", "form", "7", "copy", "12", "draft"],
}


def funsd(archive: str | Path | None = None) -> Path:
    """The unpacked data set, from its download or from your copy of the zip file or folder."""
    source = Path(archive).expanduser() if archive else fetch(FUNSD_URL, None)
    if source.is_dir():
        return _root_in(source, source)
    if not source.is_file():
        raise BadInput(f"There is no file or folder {source}.")
    return _root_in(_made_once(f"funsd-{files.of_file(source)[:12]}", lambda to: _unzip(source, to)), source)


def generated_forms() -> Path:
    return _made_once(f"generated-{files.of_file(Path(__file__))[:12]}", _generate)


def _made_once(name: str, make: Callable[[Path], None]) -> Path:
    return made_once(cache_folder("forms") / name, make)


def _unzip(archive: Path, target: Path) -> None:
    try:
        with zipfile.ZipFile(archive) as files:
            if sum(entry.file_size for entry in files.infolist()) > LARGEST_ARCHIVE:
                raise BadInput(f"{archive} unpacks to more than the limit of {LARGEST_ARCHIVE:,} bytes.")
            target.mkdir()
            files.extractall(target, [name for name in files.namelist() if not name.startswith("__MACOSX")])
    except (zipfile.BadZipFile, EOFError) as error:
        raise BadInput(
            f"{archive} is not a whole zip file ({error}). Delete it and fetch it again."
        ) from None


def _root_in(folder: Path, source: Path) -> Path:
    for root in (folder, *sorted(folder.iterdir())):
        if all((root / part / kind).is_dir() for part in PARTS for kind in ("annotations", "images")):
            return root
    raise BadInput(f"{source} needs training_data and testing_data, each with annotations and images.")


def _generate(target: Path) -> None:
    chance = random.Random(0)
    for part, count in PARTS.items():
        for kind in ("annotations", "images"):
            (target / part / kind).mkdir(parents=True)
        for number in range(count):
            page = Image.new("L", _PAGE, 255)
            form = _draw_form(ImageDraw.Draw(page), chance)
            page.save(target / part / "images" / f"{number:03}.png")
            (target / part / "annotations" / f"{number:03}.json").write_text(json.dumps({"form": form}))


def _draw_form(pen: ImageDraw.ImageDraw, chance: random.Random) -> list[dict[str, Any]]:
    """A header, rows of a question and its answer, and a footer. Words alone do not give the label away."""
    rows = [
        [("header", 140)],
        *[[("question", 20), ("answer", 210)]] * chance.randint(5, 10),
        [("other", 20)],
    ]
    form: list[dict[str, Any]] = []
    for row, entities in enumerate(rows):
        for label, left in entities:
            words, top = [], 20 + 40 * row
            for place, text in enumerate(chance.choices(_WORDS[label], k=chance.randint(1, 3))):
                pen.text((left + 55 * place, top), text)
                words.append(
                    {
                        "text": text,
                        "box": [left + 55 * place, top, left + 55 * place + 6 * len(text), top + 12],
                    }
                )
            box = [*words[0]["box"][:2], *words[-1]["box"][2:]]
            text = " ".join(str(word["text"]) for word in words)
            form.append(
                {"id": len(form), "label": label, "text": text, "box": box, "words": words, "linking": []}
            )
    return form
