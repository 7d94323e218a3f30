"""How long the reports take."""

import json
import tempfile
from pathlib import Path

from measuring import Results, dsrepro


def quick_reports() -> Results:
    with tempfile.TemporaryDirectory() as out:
        first = dsrepro("report", "--device", "cpu", "--out", out).seconds
        results = [json.loads(path.read_text()) for path in sorted(Path(out).glob("*/result.json"))]
        each = ", ".join(f"{result['issue']} {result['provenance']['seconds']}" for result in results)
        yield first <= 900, f"from an empty store: {first:.0f} s (900): {each}"
        again = dsrepro("report", "--device", "cpu", "--out", out).seconds
        yield again <= 90, f"from the store: {again:.0f} s (90)"
        largest = max(path.stat().st_size for path in Path(out).glob("*/report.html")) / 1e6
        yield largest < 5, f"the largest report: {largest:.1f} MB (5)"


def quick_audit() -> Results:
    with tempfile.TemporaryDirectory() as out:
        seconds = dsrepro("report", "release_audit", "--device", "cpu", "--out", out).seconds
        result = json.loads(Path(out, "release_audit/result.json").read_text())
    yield seconds <= 600, f"from an empty store: {seconds:.0f} s (600). {result['headline']}"
