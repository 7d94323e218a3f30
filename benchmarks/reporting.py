"""How long the reports take."""

import compileall
import json
import os
import subprocess
import tempfile
from pathlib import Path
from unittest.mock import patch

from dsrepro.system.cache import cache_folder
from measuring import SHARED, Results, dsrepro

ROOT = Path(__file__).parents[1]
FIRST_RELEASE, FIRST_FIVE = "9f61575", (966, 1436, 2724, 4550, 5175)


def first_five() -> float:
    """The seconds that the first release takes over its five, with a store of its own."""
    with tempfile.TemporaryDirectory() as folder:
        tree = subprocess.run(["git", "archive", FIRST_RELEASE], cwd=ROOT, capture_output=True, check=True)
        subprocess.run(["tar", "-x"], cwd=folder, input=tree.stdout, check=True)
        compileall.compile_dir(Path(folder, "lib"), quiet=1)
        cache = Path(folder, "cache")
        cache.mkdir()
        for kind in SHARED:
            (cache / kind).symlink_to(cache_folder(kind).resolve())
        with patch.dict(os.environ, PYTHONPATH=f"{folder}/lib", DSREPRO_CACHE=str(cache)):
            return dsrepro("report", "--device", "cpu", "--out", "out", cwd=folder).seconds


def quick_reports() -> Results:
    before = first_five()
    with tempfile.TemporaryDirectory() as out:
        first = dsrepro("report", "--device", "cpu", "--out", out).seconds
        results = [json.loads(path.read_text()) for path in sorted(Path(out).glob("*/result.json"))]
        each = ", ".join(f"{result['issue']} {result['provenance']['seconds']}" for result in results)
        yield (
            first <= 1.5 * before,
            f"{len(results)} from an empty store: {first:.0f} s, against {before:.0f} s for the five of "
            f"{FIRST_RELEASE}: {first / before:.2f} times (1.5): {each}",
        )
        again = dsrepro("report", *FIRST_FIVE, "--device", "cpu", "--out", out).seconds
        yield again <= 90, f"those five from the store: {again:.0f} s (90)"
        largest = max(path.stat().st_size for path in Path(out).glob("*/report.html")) / 1e6
        yield largest < 5, f"the largest report: {largest:.1f} MB (5)"


def quick_audit() -> Results:
    with tempfile.TemporaryDirectory() as out:
        seconds = dsrepro(
            "report", "release_audit", "-p", "release=0.20.4", "--device", "cpu", "--out", out
        ).seconds
        result = json.loads(Path(out, "release_audit/result.json").read_text())
    yield seconds <= 600, f"from an empty store: {seconds:.0f} s (600). {result['headline']}"
