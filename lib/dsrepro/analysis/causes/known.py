"""Upstream threads that describe a cause. They add a link once the cause is found, and decide nothing."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from packaging.version import InvalidVersion, Version

TABLE = Path(__file__).with_name("known_defects.json")


def upstream_link(kind: str, tags: frozenset[str], version: str, settings: Mapping[str, Any]) -> str | None:
    try:
        release = Version(Version(version).base_version)
    except InvalidVersion:
        return None
    settings = {"pipeline stages": 1} | dict(settings)
    settings["pipeline"] = settings["pipeline stages"] > 1
    for defect in json.loads(TABLE.read_text()):
        in_range = Version(defect["from"]) <= release <= Version(defect["to"])
        alike = defect["cause"] == kind and tags.issuperset(defect["tags"])
        if alike and in_range and defect["when"].items() <= settings.items():
            return defect["link"]
    return None
