"""Keeps folders, host names and secrets, ours and a reporter's, out of what gets attached to a thread."""

import os
import re
import socket
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from dsrepro.cache import cache_root

HIDDEN = "HIDDEN"
_SECRET_NAME = re.compile(
    r"(?:^|[_.])(?:token|secret|password|passwd|(?:api_?)?key|credentials?)$", re.IGNORECASE
)
_FOREIGN = [
    (re.compile(pattern), replacement)
    for pattern, replacement in {
        r"(?<![\w.])(?:/[\w.-]{1,40}){0,4}?/(?:home\w{0,3}|[Uu]sers?)/[^\s/'\"]{1,80}|"
        r"(?<![\w./])/root\b": "~",
        r"\b[A-Za-z]:(?:\\{1,2}|/)Users(?:\\{1,2}|/)[^\\/'\"\n]{1,80}": "~",
        r"\b(?:hf_|gh[pousr]_|github_pat_|sk-|xox[abp]-|AKIA)(?=[\w-]{0,200}?[A-Z0-9])[\w-]{16,}": HIDDEN,
        r"(?<=://)[^\s/@'\"]{1,200}@": "",
    }.items()
]
_ADDRESS = re.compile(r"(?<=://)[^\s/'\"]+|\b\d{1,3}(?:\.\d{1,3}){3}\b|\b[\w.-]{1,80}@[\w-]+(?:\.[\w-]+)+")


def scrub_foreign(text: str) -> str:
    """For a stranger's text, in which any address may be a private one."""
    return _ADDRESS.sub("HOST", _without_homes_and_tokens(text))


def without_secrets(settings: dict[Any, Any]) -> dict[Any, Any]:
    return {
        key: HIDDEN if isinstance(value, str) and _SECRET_NAME.search(str(key)) else value
        for key, value in settings.items()
    }


def _without_homes_and_tokens(text: str) -> str:
    for pattern, replacement in _FOREIGN:
        text = pattern.sub(replacement, text)
    return text


def scrub(text: str) -> str:
    places = {
        sysconfig.get_path("purelib"): "site-packages",
        sysconfig.get_path("stdlib"): "python",
        str(Path(__file__).parent): "dsrepro",
        str(cache_root()): "$DSREPRO_CACHE",
        str(Path.cwd()): ".",
        str(Path.home()): "~",
        tempfile.gettempdir(): "$TMPDIR",
    }
    for place in sorted(places, key=len, reverse=True):
        if len(place) > 1:
            text = re.sub(rf"(?<![\w.+/-]){re.escape(place)}(?![\w-])", places[place], text)
    for name, secret in os.environ.items():
        if len(secret) >= 12 and secret in text and _SECRET_NAME.search(name):
            text = text.replace(secret, HIDDEN)
    text = _without_homes_and_tokens(text)
    # A name that is one plain word, such as "gpu" or "test", would take ordinary prose with it.
    host = socket.gethostname()
    return text if host.isalpha() else re.sub(rf"\b{re.escape(host)}\b", "HOST", text)
