"""What made a report, and how its reader makes it again."""

import json
import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dsrepro.publish.parameters import STAND_IN
from dsrepro.publish.result import Result
from dsrepro.system.folders import shipped_folder
from dsrepro.system.privacy import scrub
from dsrepro.system.wording import joined_by_and

LONGEST_ON_FIRST_SCREEN = 90


@dataclass(frozen=True)
class HowToRepeat:
    """The commands run as they are pasted, so whatever must be done first is said in the sentences."""

    sentences: str
    commands: str


def command_for(name: str, values: Mapping[str, Any]) -> str:
    words = ["dsrepro", "report", name]
    for key, value in values.items():
        text = scrub(value) if isinstance(value, str) else json.dumps(value)
        words += [f"--{key}", text] if key in ("profile", "device") else ["-p", f"{key}={text}"]
    return shlex.join(words)


def local_inputs(values: Mapping[str, Any]) -> list[str]:
    """These parameters name what only this machine has: a file, a folder or text that was pasted."""
    texts = {name: value for name, value in values.items() if isinstance(value, str)}
    return [name for name, text in texts.items() if text == STAND_IN or _is_a_path(text)]


def _is_a_path(text: str) -> bool:
    # Unlike Path's, these take text that is too long for a name.
    return scrub(text) != text or os.path.exists(os.path.expanduser(text))  # noqa: PTH110, PTH111


def made_by(result: Result) -> str:
    """This is empty until a report is written, as only then is its command known."""
    command = result["provenance"].get("command")
    if not command:
        return ""
    tool = "Made by dsrepro, which reruns DeepSpeed issues in notebooks"
    if len(command) > LONGEST_ON_FIRST_SCREEN or "`" in command:
        return f'{tool} (the command is under "To repeat").'
    return f"{tool}: `{command}`."


def recipe_for(result: Result) -> HowToRepeat:
    provenance = result["provenance"]
    name = result.get("notebook")
    sentences = ["Run this in a clone of dsrepro's repository, on Linux with Python 3.11 or newer."]
    if name and not (shipped_folder("notebooks") / f"{name}.ipynb").exists():
        sentences.append(f"The notebook `{name}.ipynb` does not come with it, so put that in `notebooks/`.")
    if provenance.get("local inputs"):
        names = joined_by_and([f"`{each}`" for each in provenance["local inputs"]])
        sentences.append(f"The report does not hold the files behind {names}: give the path of your copy.")
    return HowToRepeat(" ".join(sentences), f"make install\n.venv/bin/{provenance['command']}")


def versions_of(result: Result) -> dict[str, Any]:
    """This is the software and hardware, without what the recipe says."""
    left_out = ("parameters", "command", "local inputs", "seconds")
    return {name: value for name, value in result["provenance"].items() if name not in left_out}
