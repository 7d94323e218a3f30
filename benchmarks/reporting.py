"""How long the reports take."""

import compileall
import json
import os
import subprocess
import tempfile
from pathlib import Path
from unittest.mock import patch

from dsrepro.launch.machine import devices
from dsrepro.publish.catalog import find_notebooks
from dsrepro.system.cache import cache_folder
from measuring import SHARED, Measured, Results, dsrepro

ROOT = Path(__file__).parents[1]
EARLIER = "8b865e2"
KEEP = "DSREPRO_BENCH_REPORTS"
"""A folder to build into, such as `reports`, for whoever wants to keep that very build."""


def make_reports(out: Path, cwd: Path) -> Measured:
    """These are the words of `make reports`, so that it finds a kept build up to date."""
    on_cpu = ["--device", "cpu"] if devices.gpus() else []
    return dsrepro("report", "--profile", "quick", *on_cpu, "--out", out, cwd=cwd)


def earlier_ten() -> Measured:
    """That commit's own code and notebooks, with an empty store of their own."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tree = subprocess.run(["git", "archive", EARLIER], cwd=ROOT, capture_output=True, check=True)
        subprocess.run(["tar", "-x"], cwd=folder, input=tree.stdout, check=True)
        compileall.compile_dir(folder / "lib", quiet=1)
        cache = folder / "cache"
        cache.mkdir()
        for kind in SHARED:
            (cache / kind).symlink_to(cache_folder(kind).resolve())
        with patch.dict(os.environ, PYTHONPATH=f"{folder}/lib", DSREPRO_CACHE=str(cache)):
            return make_reports(folder / "out", cwd=folder)


def quick_reports() -> Results:
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(os.environ.get(KEEP) or scratch).absolute()
        folders = [out / notebook.stem for notebook in find_notebooks([])]
        for folder in folders:
            (folder / "executed.ipynb").unlink(missing_ok=True)  # Without it, no report is up to date.
        first = make_reports(out, cwd=ROOT)
        before = earlier_ten()
        results = [json.loads((folder / "result.json").read_text()) for folder in folders]
        each = ", ".join(f"{result['issue']} {result['provenance']['seconds']}" for result in results)
        yield (
            first.seconds <= 0.8 * before.seconds,
            f"{len(results)} from an empty store: {first.seconds:.0f} s, against {before.seconds:.0f} s for "
            f"the ten of {EARLIER}: {first.seconds / before.seconds:.2f} times (0.8): {each}",
        )
        # Either of these would make one of the two times mean something else.
        installs = [build.output.count("Installing DeepSpeed") for build in (first, before)]
        yield not any(installs), f"releases that those two builds had to install: {installs} (none)"
        untested = [result["issue"] for result in results if result["verdict"] == "cannot_test"]
        yield not untested, f"reports that could not test their claim: {untested} (none)"

        again = make_reports(out, cwd=ROOT)
        skipped = again.output.count(": up to date")
        yield again.seconds < 10, f"again, with {skipped} up to date: {again.seconds:.1f} s (10)"
        sizes = {folder.name: (folder / "report.html").stat().st_size / 1e6 for folder in folders}
        largest = max(sizes, key=lambda name: sizes[name])
        yield sizes[largest] < 5, f"the largest report, {largest}: {sizes[largest]:.2f} MB (5)"


def quick_audit() -> Results:
    with tempfile.TemporaryDirectory() as out:
        seconds = dsrepro(
            "report", "release_audit", "-p", "release=0.20.4", "--device", "cpu", "--out", out
        ).seconds
        result = json.loads(Path(out, "release_audit/result.json").read_text())
    yield seconds <= 600, f"from an empty store: {seconds:.0f} s (600). {result['headline']}"
