"""What is a report on, where one notebook serves many threads, recordings or releases?

Such a notebook gives its `Study` a topic from one of the first three functions. The newest report is always
in the notebook's own folder, and folder.py calls `make_room` to move one on another topic out of its way:

    reports/triage/                            the newest
    reports/triage--thread.md-0123456789/      an earlier one, under its topic's name and digest
"""

import glob
import hashlib
import itertools
import json
import os
import re
import string
from importlib import metadata
from pathlib import Path

from dsrepro.publish.result import Topic
from dsrepro.system import files
from dsrepro.values.release_name import normal_release, short_name

_LONGEST_NAME = 40


def thread_topic(thread: str) -> Topic:
    """Returns the topic of a thread, given as text or as a file's path.

    It goes by the text, as people save one thread after another under the same name.
    """
    path = os.path.expanduser(thread.strip())  # noqa: PTH111
    # Unlike Path's method, this does not raise on text that is too long for a file's name.
    if os.path.isfile(path):  # noqa: PTH113
        name = Path(path).name
        text = Path(path).read_bytes()
    else:
        name = "pasted text"
        text = thread.encode(errors="replace")
    # Pasting a thread into a cell changes its white space, and it is still the same thread.
    words = text.translate(None, string.whitespace.encode())
    return _make_topic(name, [hashlib.sha256(words).hexdigest()])


def recordings_topic(*folders: str | Path | None) -> Topic:
    """Returns the topic of recordings. It goes by their contents, as a folder's name can be used again."""
    paths = [Path(folder).expanduser().resolve() for folder in folders if folder]
    return _make_topic(
        " and ".join(path.name for path in paths), [files.hash_of_path(path) for path in paths]
    )


def release_topic(release: str | None, base: str | None = None) -> Topic:
    """Returns the topic of a release, or of a release against its `base`. None is the installed one.

    A checkout goes by its folder, so that gating it after each edit leaves no pile of reports.
    """
    # Unlike `own_release`, this keeps a suffix such as +a1b2c3, so two builds of one version are two topics.
    releases = [normal_release(release) if release else metadata.version("deepspeed")]
    if base:
        releases.append(normal_release(base))
    return _make_topic(" against ".join(map(short_name, releases)), releases)


def make_room(folder: Path, topic: Topic | None) -> Path | None:
    """Moves a report on another topic out of `folder`, and gives its new place.

    An earlier report on this topic comes back, to be replaced as if it had never left.
    """
    moved_to = None
    if (folder / "result.json").exists() and not _is_on_topic(folder, topic):
        moved_to = folder.rename(_free_place(folder))
    if topic and not folder.exists():
        for earlier in sorted(folder.parent.glob(f"{glob.escape(folder.name)}--*")):
            # Someone may have copied or renamed a report to keep it, so the name must be ours too.
            if earlier.name.endswith(topic["digest"]) and _is_on_topic(earlier, topic):
                earlier.rename(folder)
                break
    return moved_to


def topic_in(folder: Path) -> Topic | None:
    """Reads the topic of the report in `folder`, or returns None if it has none."""
    try:
        stored = json.loads((folder / "result.json").read_bytes())["topic"]
        return {"name": str(stored["name"]), "digest": str(stored["digest"])}
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _make_topic(name: str, parts: list[str]) -> Topic:
    return {"name": name, "digest": files.hash_of_value(parts)[:10]}


def _is_on_topic(folder: Path, topic: Topic | None) -> bool:
    stored = topic_in(folder)
    if stored is None or topic is None:
        return stored == topic
    return stored["digest"] == topic["digest"]


def _free_place(folder: Path) -> Path:
    """Returns an unused name beside `folder` for the report in it, made from that report's topic."""
    topic = topic_in(folder)
    words = f"{topic['name'][:_LONGEST_NAME]} {topic['digest'][:_LONGEST_NAME]}" if topic else "earlier"
    # These characters need no quotes in a shell, and cannot lead out of the reports' folder.
    label = "-".join(re.findall(r"[\w.]+", words, re.ASCII))
    endings = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    places = (folder.with_name(f"{folder.name}--{label}{ending}") for ending in endings)
    return next(place for place in places if not place.exists())
