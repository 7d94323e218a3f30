"""Is dsrepro right about public threads? It does what each reporter would, from the manual, and grades that.

The cases are in benchmarks/threads, and thread_cases.py has their format. Each has these parts:

    faulty   `watch` the stand-in: with --stall and --end-on-stall for a hang, and --memory for memory
    mended   the same with the thread's fix, on which no alarm may be raised
    good     the same for the reporter's good run, if they had one. It is then compared with the faulty one.
    triage   `report triage` on the paste

All that is printed stays in build/threads/CASE: dsrepro's answer as PART.txt and PART.json, and the rest as
PART.log. A part that is not run keeps its earlier answer, and --kept only grades those again.

The grade goes by verdicts and origins. It is `wrong` for a false all-is-well, cause or origin, or an alarm on
the mended run. Otherwise it is `cause` if the case's `names_cause` matches an answer that shows the fault,
`right` if an answer only shows it, and `refused` if none does. The exit code is 1 if a case is wrong or lacks
an answer.

--truth runs the faulty and the mended script without dsrepro, and prints their RESULT lines or last error.
Add --patches for what cannot start on a CPU unaided: a release before 0.15.2, fp16, Trainer or Lightning.
Every command starts anew, as a reporter's does. Only dsrepro's own scripts can be forked from a warm server.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import get_args

from dsrepro import compare
from dsrepro.contract.folder import WatchOrder
from dsrepro.display import terminal
from dsrepro.launch.command import start_folder
from dsrepro.launch.releases.index import pip
from dsrepro.launch.releases.install import install
from dsrepro.system import files
from dsrepro.system.cache import cache_folder, made_once
from dsrepro.system.errors import BadInput
from thread_cases import SETS, THREADS, Grade, Thread, Variant, chosen
from thread_grades import answers_in, grade

KEPT = THREADS.parents[1] / "build" / "threads"
PARTS = ("faulty", "mended", "good", "triage")
COLUMNS = ("faulty", "mended", "compare", "triage")
DSREPRO = [sys.executable, "-m", "dsrepro"]
ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}
TIME_LIMIT = 1800
GRACE_SECONDS = 60
ERROR_LINE = re.compile(r"^(?:\[rank\d+\]: )?[\w.]*(?:Error|Exception)\b.*", re.MULTILINE)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("only", nargs="*", help="cases or sets; all if there is none")
    parser.add_argument("--parts", default=",".join(PARTS), help="those to run, with commas between them")
    parser.add_argument("--kept", action="store_true", help="run nothing, and grade the kept output")
    parser.add_argument("--truth", action="store_true", help="run the scripts without dsrepro")
    parser.add_argument("--patches", action="store_true", help="with --truth: patch, but record nothing")
    parser.add_argument("--stall", type=int, default=60, help="seconds without progress that make a hang")
    options = parser.parse_args()
    parts = [] if options.kept else options.parts.split(",")
    if not set(parts) <= set(PARTS):
        parser.error(f"The parts are {', '.join(PARTS)}.")
    try:
        threads = chosen(options.only)
    except BadInput as error:
        parser.error(str(error))

    if options.truth:
        for thread in threads:
            print_truth(thread, parts, options.patches, options.stall)
        return 0

    counts: dict[str, Counter[str]] = {name: Counter() for name in SETS}
    print_row("case", "complaint", list(COLUMNS), "at first", "grade")
    for thread in threads:
        run_parts(thread, parts, options.stall)
        counts[thread.set][print_grade(thread)] += 1
    for name, counted in counts.items():
        if counted:
            each = ", ".join(f"{counted[word]} {word}" for word in (*get_args(Grade), "unfinished"))
            print(f"{name}, {counted.total()} cases: {each}")
    return int(any(counted["wrong"] or counted["unfinished"] for counted in counts.values()))


def run_parts(thread: Thread, parts: list[str], stall: int) -> None:
    kept = KEPT / thread.name
    kept.mkdir(parents=True, exist_ok=True)
    variants = variants_of(thread, parts)
    for part, variant in variants.items():
        watch(thread, part, variant, stall)
    if variants and thread.had_good_run:
        good = "good" if thread.good else "mended"
        keep_finding(kept / "compare", [kept / good, kept / "faulty"])
    if "triage" in parts:
        triage(thread)


def variants_of(thread: Thread, parts: list[str]) -> dict[str, Variant]:
    variants = {"faulty": thread.faulty, "mended": thread.mended, "good": thread.good}
    return {part: variant for part, variant in variants.items() if variant and part in parts}


def watch(thread: Thread, part: str, variant: Variant, stall: int) -> None:
    recording = KEPT / thread.name / part
    shutil.rmtree(recording, ignore_errors=True)
    flags = ["--out", str(recording)]
    if variant.release:
        flags += ["--release", variant.release]
    if thread.complaint == "hang":
        flags += ["--stall", str(stall), "--end-on-stall"]
    if thread.complaint == "memory":
        flags.append("--memory")
    command = [*DSREPRO, "watch", *flags, "--", *torchrun(thread, variant)]
    has_ended = run(command, thread, recording.with_suffix(".log"), importing(packages_of(variant)))
    if not has_ended:
        # The verdict on a run that we have cut short is not one that its reporter would have got.
        shutil.rmtree(recording, ignore_errors=True)
    keep_finding(recording, [recording])


def keep_finding(stem: Path, recordings: list[Path]) -> None:
    """`compare` gives the verdict of `watch` again for one recording, and compares two."""
    stem.with_suffix(".json").unlink(missing_ok=True)
    try:
        finding = compare(*recordings)
    except BadInput as error:
        stem.with_suffix(".txt").write_text(f"{error}\n", encoding="utf-8")
        return
    stem.with_suffix(".txt").write_text(terminal.as_text(finding) + "\n", encoding="utf-8")
    stem.with_suffix(".json").write_text(json.dumps(terminal.as_object(finding), indent=1), encoding="utf-8")


def triage(thread: Thread) -> None:
    kept = KEPT / thread.name
    shutil.rmtree(kept / "triage", ignore_errors=True)
    (kept / "triage.json").unlink(missing_ok=True)
    command = [*DSREPRO, "report", "triage", "--device", "cpu", "--out", str(kept)]
    # Shrinking a difference to repro.py takes a minute, and changes no verdict.
    for parameter in ["thread=paste.md", "reproducer=false", *thread.triage]:
        command += ["-p", parameter]
    run(command, thread, kept / "triage.log", {})
    if (kept / "triage" / "result.json").exists():
        shutil.copy(kept / "triage" / "summary.md", kept / "triage.txt")
        shutil.copy(kept / "triage" / "result.json", kept / "triage.json")


def print_grade(thread: Thread) -> str:
    answers = answers_in(KEPT / thread.name)
    is_due = {"faulty": thread.faulty, "mended": thread.mended, "triage": True}
    is_due["compare"] = thread.faulty and thread.had_good_run
    missing = [part for part in COLUMNS if is_due[part] and part not in answers]
    verdicts = [answers[part].verdict if part in answers else "-" for part in COLUMNS]
    word: str
    word, reason = grade(thread, answers)
    if missing:
        reason = f"no answer from {', '.join(missing)}; {word} so far"
        word = "unfinished"
    graded = f"{word} ({reason})" if reason else word
    print_row(thread.name, thread.complaint, verdicts, thread.first_grade or "-", graded)
    return word


def print_row(name: str, complaint: str, verdicts: list[str], at_first: str, graded: str) -> None:
    columns = "".join(f"{verdict:<18}" for verdict in verdicts)
    print(f"{name:<22}{complaint:<12}{columns}{at_first:<10}{graded}", flush=True)


def print_truth(thread: Thread, parts: list[str], is_patched: bool, stall: int) -> None:
    (KEPT / thread.name).mkdir(parents=True, exist_ok=True)
    # A hung script needs time to start as well.
    limit = 3 * stall if thread.complaint == "hang" else TIME_LIMIT
    for part, variant in variants_of(thread, parts).items():
        log = KEPT / thread.name / f"truth-{part}.log"
        release = [install(variant.release)] if variant.release else []
        with start_up(is_patched, variant.release) as first:
            variables = importing([first, *release, *packages_of(variant)])
            if release:
                # A kernel that one release built must not be loaded by another.
                variables["TORCH_EXTENSIONS_DIR"] = str(
                    cache_folder("kernels") / f"{release[0].name}-watched"
                )
            has_ended = run(torchrun(thread, variant), thread, log, variables, limit)
        printed = log.read_text(encoding="utf-8", errors="replace")
        lines = re.findall(r"RESULT.*", printed)
        if has_ended:
            # torchrun's own error comes last, and only says that a rank failed.
            lines += [line for line in ERROR_LINE.findall(printed) if "ChildFailedError" not in line][-1:]
        else:
            lines.append(f"It had not ended after {limit} s.")
        for line in lines or [f"It printed no RESULT line. See {log}."]:
            print(f"{thread.name} {part}: {line}", flush=True)


@contextmanager
def start_up(is_patched: bool, release: str | None) -> Iterator[Path]:
    """Gives the folder whose `sitecustomize.py` a run for the truth starts with."""
    if not is_patched:
        yield THREADS
        return
    order: WatchOrder = {
        "steps": None,
        "release": release,
        "ends_with": None,
        "records": False,
        "memory": False,
        "stall": TIME_LIMIT,
        "shared_gpus": [],
    }
    with tempfile.TemporaryDirectory() as folder, start_folder(Path(folder), order) as start:
        yield start


def torchrun(thread: Thread, variant: Variant) -> list[str]:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    return [*launcher, "--nproc-per-node", str(thread.ranks), "train.py", *variant.arguments]


def packages_of(variant: Variant) -> list[Path]:
    """The folder of the reporter's packages, if they had any of their own."""
    if not variant.packages:
        return []

    def make(folder: Path) -> None:
        pip("install", "--no-deps", "--target", str(folder), *variant.packages, cwd=folder.parent)

    name = f"thread-packages.{files.hash_of_value(sorted(variant.packages))[:12]}"
    return [made_once(cache_folder("releases") / name, make)]


def importing(folders: list[Path]) -> dict[str, str]:
    paths = [*map(str, folders), os.environ.get("PYTHONPATH", "")]
    return ON_CPU | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def run(
    command: list[str], thread: Thread, log: Path, variables: dict[str, str], limit: int = TIME_LIMIT
) -> bool:
    """Runs the command in a scratch copy of the case's folder, and says whether it ended by itself."""
    # DeepSpeed looks for ninja on the PATH.
    programs = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    environment = os.environ | variables | {"PATH": programs}
    with tempfile.TemporaryDirectory() as scratch, log.open("w") as output:
        shutil.copytree(thread.folder, scratch, dirs_exist_ok=True)
        process = subprocess.Popen(
            command, cwd=scratch, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
        try:
            process.wait(limit)
        except subprocess.TimeoutExpired:
            # torchrun ends its ranks on SIGTERM, and would leave them running if it were killed.
            process.terminate()
            process.wait(GRACE_SECONDS)
            return False
    return True


if __name__ == "__main__":
    sys.exit(main())
