"""What made a report, and how does its reader make it again?

As a report is written, `command_for` and `local_inputs` go into its provenance. The other functions word that
provenance for the page and for the summary.
"""

import json
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dsrepro.publish.parameters import STAND_IN, is_existing_path
from dsrepro.publish.result import Result
from dsrepro.system.folders import shipped_folder
from dsrepro.system.privacy import scrub
from dsrepro.system.wording import joined_by_and

_LONGEST_COMMAND_ON_FIRST_SCREEN = 90


@dataclass(frozen=True)
class HowToRepeat:
    """The commands run as they are pasted, so whatever must be done first is said in the sentences."""

    sentences: str
    commands: str


def command_for(name: str, values: Mapping[str, Any]) -> str:
    """Returns the command that runs this notebook with these values, with this machine's paths hidden."""
    words = ["dsrepro", "report", name]
    for key, value in values.items():
        text = scrub(value) if isinstance(value, str) else json.dumps(value)
        if key in ("profile", "device"):
            words += [f"--{key}", text]
        else:
            words += ["-p", f"{key}={text}"]
    return shlex.join(words)


def local_inputs(values: Mapping[str, Any]) -> list[str]:
    """Returns the parameters that name what only this machine has: a file, a folder or pasted text."""
    return [name for name, value in values.items() if isinstance(value, str) and _is_local(value)]


def _is_local(text: str) -> bool:
    # What `scrub` would hide is this machine's too, even if there is no such file.
    return text == STAND_IN or scrub(text) != text or is_existing_path(text)


def made_by(result: Result) -> str:
    """Returns the first screen's sentence on what made the report. It is empty until a report is written,
    as only then is the command known.
    """
    command = result["provenance"].get("command")
    if not command:
        return ""
    tool = "Made by dsrepro, which reruns DeepSpeed issues in notebooks"
    if len(command) > _LONGEST_COMMAND_ON_FIRST_SCREEN or "`" in command:
        return f'{tool} (the command is under "To repeat").'
    return f"{tool}: `{command}`."


def recipe_for(result: Result) -> HowToRepeat:
    """Returns what a report says under "To repeat"."""
    provenance = result["provenance"]
    name = result.get("notebook")
    sentences = ["Run this in a clone of dsrepro's repository, on Linux with Python 3.11 or newer."]
    if name and not (shipped_folder("notebooks") / f"{name}.ipynb").exists():
        sentences.append(f"The notebook `{name}.ipynb` does not come with it, so put that in `notebooks/`.")
    if provenance.get("local inputs"):
        names = joined_by_and([f"`{parameter}`" for parameter in provenance["local inputs"]])
        sentences.append(f"The report does not hold the files behind {names}: give the path of your copy.")
    return HowToRepeat(" ".join(sentences), f"make install\n.venv/bin/{provenance['command']}")


def versions_of(result: Result) -> dict[str, Any]:
    """Returns the provenance's software and hardware, without what the recipe says."""
    left_out = ("parameters", "command", "local inputs", "seconds")
    return {name: value for name, value in result["provenance"].items() if name not in left_out}
