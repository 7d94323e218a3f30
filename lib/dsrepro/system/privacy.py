"""Keeps folders, host names and secrets, ours and a reporter's, out of what gets attached to a thread.

`scrub` is for text that was made on this machine, whose folders, host name and secret variables are known and
can be replaced exactly. `scrub_foreign` is for pasted text, in which they can only be recognized by their
shape. Both turn `/home/ann/train.py` into `~/train.py`, and an access token into `HIDDEN`.
"""

import os
import re
import socket
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from dsrepro.system.cache import cache_root

HIDDEN = "HIDDEN"
_SECRET_NAME = re.compile(
    r"(?:^|[_.])(?:token|secret|password|passwd|(?:api_?)?key|credentials?)$", re.IGNORECASE
)
# A path can follow these with no space between: a flag such as `-I`, a run of `..`, a URL's scheme, an
# escaped line break, and a compiler's colour code. `-Isrc/home` is no such case, but a relative path.
_PREFIX = (
    r"(?<![\w./-])(?:-(?![IL][a-z])-?[A-Za-z][A-Za-z+_-]{0,30}|-[IL])(?:\.\.(?:/\.\.){0,20})?"
    r"|(?<![\w./-])\.\.(?:/\.\.){0,20}"
    r"|\bfile:(?://[\w.-]{0,80})?|:///?(?=/)"
    r"|\\[nrt]|\[[0-9;]{0,12}[mK]"
)
_PATH_STARTS = rf"({_PREFIX}|(?<![\w.+/-]))"
_HOME = r"(?:/[\w.-]{1,40}){0,8}?/(?:home\w{0,3}|[Uu]sers?)/[^\s/\\'\",:;\x1b]{1,80}"
_HOMES_AND_TOKENS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in {
        # These three are a home folder on Linux or macOS, root's, and one on Windows.
        rf"({_PREFIX}|(?<![\w.])(?<!http:/)(?<!https:/)){_HOME}": r"\1~",
        rf"{_PATH_STARTS}/root\b": r"\1~",
        rf"({_PREFIX}|/I|\b)[A-Za-z]:(?:\\{{1,2}}|/)Users(?:\\{{1,2}}|/)[^\\/'\"\n]{{1,80}}": r"\1~",
        # Tokens of Hugging Face, GitHub, OpenAI, Slack and AWS are known by how they start.
        r"\b(?:hf_|gh[pousr]_|github_pat_|sk-|xox[abp]-|AKIA)(?=[\w-]{0,200}?[A-Z0-9])[\w-]{16,}": HIDDEN,
        # This is the `user:password@` of a URL.
        r"(?<=://)[^\s/@'\"]{1,200}@": "",
    }.items()
]
# An address is the host of a URL, an IPv4 address, or `user@host.domain`.
_ADDRESS = re.compile(r"(?<=://)[^\s/'\"]+|\b\d{1,3}(?:\.\d{1,3}){3}\b|\b[\w.-]{1,80}@[\w-]+(?:\.[\w-]+)+")


def scrub(text: str) -> str:
    """Removes this machine's folders, secrets and host name, and any other home folder or token."""
    text = _without_local_folders(text)
    text = _without_secret_variables(text)
    text = _without_homes_and_tokens(text)
    return _without_host_name(text)


def scrub_foreign(text: str) -> str:
    """Removes home folders, tokens and every address from a stranger's text, as any may be private."""
    return _ADDRESS.sub("HOST", _without_homes_and_tokens(text))


def without_secrets(settings: dict[Any, Any]) -> dict[Any, Any]:
    """Hides the strings under keys such as `api_key`. It does not look into nested dicts."""
    return {
        key: HIDDEN if isinstance(value, str) and _SECRET_NAME.search(str(key)) else value
        for key, value in settings.items()
    }


def _without_homes_and_tokens(text: str) -> str:
    for pattern, replacement in _HOMES_AND_TOKENS:
        text = pattern.sub(replacement, text)
    return text


def _without_local_folders(text: str) -> str:
    placeholders = _local_folders()
    # The longest goes first, since site-packages lies within the prefix, and that may lie within the home.
    for folder in sorted(placeholders, key=len, reverse=True):
        if folder in text:
            pattern = rf"{_PATH_STARTS}{re.escape(folder)}(?![\w-])"
            text = re.sub(pattern, rf"\g<1>{placeholders[folder]}", text)
    return text


def _local_folders() -> dict[str, str]:
    """This machine's folders, each with the placeholder that is shown for it."""
    folders = {
        sys.base_prefix: "$PREFIX",
        sys.prefix: "$PREFIX",
        sysconfig.get_path("platlib"): "site-packages",
        sysconfig.get_path("purelib"): "site-packages",
        sysconfig.get_path("stdlib"): "python",
        str(Path(__file__).parents[1]): "dsrepro",
        str(cache_root()): "$DSREPRO_CACHE",
        str(Path.cwd()): ".",
        str(Path.home()): "~",
        tempfile.gettempdir(): "$TMPDIR",
    }
    # A compiler may name a folder by where its links lead.
    resolved = {os.path.realpath(folder): placeholder for folder, placeholder in folders.items()}
    return {
        folder: placeholder
        for folder, placeholder in (resolved | folders).items()
        if folder not in ("/", "/usr", "/usr/local")
    }


def _without_secret_variables(text: str) -> str:
    for name, secret in os.environ.items():
        # A short value could occur in the text by chance.
        if len(secret) >= 12 and secret in text and _SECRET_NAME.search(name):
            text = text.replace(secret, HIDDEN)
    return text


def _without_host_name(text: str) -> str:
    full_name = socket.gethostname()
    short_name = full_name.partition(".")[0]
    for name in (full_name, short_name):
        # A name that is one plain word, such as "gpu" or "test", would take ordinary prose with it.
        if name and not (name.isalpha() or name.isdigit()):
            text = re.sub(rf"\b{re.escape(name)}\b", "HOST", text)
    return text
