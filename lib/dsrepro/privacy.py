"""Keeps this machine's folders and name out of what gets attached to a thread."""

import re
import socket
import sysconfig
import tempfile
from pathlib import Path

from dsrepro.cache import cache_root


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
    # A name that is one plain word, such as "gpu" or "test", would take ordinary prose with it.
    host = socket.gethostname()
    return text if host.isalpha() else re.sub(rf"\b{re.escape(host)}\b", "HOST", text)
