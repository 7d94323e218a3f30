"""The scorecard's faults in the rest of a run's life, and correct runs that go through all of it."""

import random
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from dsrepro import Finding, compare
from forked import record_all, save_tiny_llama

STALL_SECONDS = 10
CHECKS = ("loading", "saving", "collectives")


@dataclass(frozen=True)
class Fault:
    script: str
    check: str
    cause: str
    release: str | None = None
    twin: str = ""
    """This is the mended script. Without one, the same script is right on `fixed_in`."""
    fixed_in: str | None = None
    first: str = ""
    """This script runs before it, and saves what it loads."""
    is_second: bool = False
    """Whether the release has an earlier defect of its own. `cause` is then words of the summary."""

    def is_named_in(self, finding: Finding) -> bool:
        if self.is_second:
            return self.cause in finding.summary
        return [cause.kind for cause in finding.causes] == [self.cause]


def _slip(script: str, check: str, cause: str, release: str | None = None) -> Fault:
    return Fault(script, check, cause, release, f"{script} right", release)


def _after_an_early_step(script: str, check: str, words: str, release: str) -> Fault:
    """No script agrees on such a release, so the twin runs on the installed one."""
    return Fault(script, check, words, release, f"{script} right", is_second=True)


def _under_trainer(flags: str, slip: str, check: str, cause: str) -> Fault:
    script = f"whole_life.py trainer ../llama {flags}"
    return Fault(f"{script} --slip {slip}", check, cause, twin=script)


def _resumed(flags: str, check: str, cause: str, release: str, fixed_in: str, how: str = "") -> Fault:
    first = f"load_and_save.py unbroken {flags}"
    return Fault(f"load_and_save.py resume {flags} {how}".strip(), check, cause, release, "", fixed_in, first)


def _hang(words: str, cause: str, release: str | None = None) -> Fault:
    return _slip(f"out_of_step.py {words}", "collectives", cause, release)


# The numbers are DeepSpeed's issues and pull requests, unless a project is named. In the first five DeepSpeed
# is at fault. In the rest our script does what the thread's did, on the release that it names or one of its
# time that runs on a CPU.
REAL = {
    "6791, 0.16.0": Fault(
        "load_and_save.py export_script 3", "saving", "wrong export", "0.16.0", fixed_in="0.16.1"
    ),
    "5439, 0.14.1": Fault(
        "load_and_save.py export 1 frozen",
        "saving",
        "tensors not saved",
        "0.14.1",
        "load_and_save.py export 1",
        "0.14.1",
    ),
    "7606, 0.18.2": Fault(
        "load_and_save.py gathered 3 hpz right",
        "loading",
        "secondary copy not loaded",
        "0.18.2",
        fixed_in="0.18.3",
    ),
    "7707, 0.18.2": _resumed("3 hpz", "loading", "secondary copy not loaded", "0.18.2", "0.18.3"),
    "4141, 0.12.6": _resumed(
        "2 bf16", "loading", "master copy not loaded", "0.12.6", "0.13.0", "module_only"
    ),
    "6667, ZeRO-2, 0.15.2": _hang("skip 2", "skipped module", "0.15.2"),
    "ms-swift 9655, 0.19.2": _hang("skip 3 prefetch", "skipped module", "0.19.2"),
    "MiniCPM-V 644, 0.14.5": _hang("twice 3", "unequal calls", "0.14.5"),
    "2993, 0.8.0": _after_an_early_step(
        "out_of_step.py save 2", "collectives", "only rank 0 went to save", "0.8.0"
    ),
    "DeepSpeedExamples 344, 0.9.3": _after_an_early_step(
        "out_of_step.py sample 3", "collectives", "only rank 0 ran a forward pass", "0.9.3"
    ),
    "8262, 0.19.5": _hang("llama 3", "unequal tokens", "0.19.5"),
    "LlamaFactory 253, 0.10.0": _after_an_early_step(
        "load_and_save.py state_dict 3 bf16", "saving", "empty tensors", "0.10.0"
    ),
}
PLANTED = {
    "fewer batches": _hang("batches 2", "unequal batches"),
    "fewer evaluations": _hang("evaluation 3", "unequal evaluation"),
    "logging on one rank": _hang("log ddp", "collective on one rank"),
    "predictions of unequal sizes": _hang("gather ddp", "unequal sizes"),
    "a sample on one rank": _under_trainer("--engine 3", "sample", "collectives", "evaluation on one rank"),
    "save_pretrained under ZeRO-3": _under_trainer("--engine 3", "save", "saving", "empty tensors"),
    "an untrained copy is saved": _slip(
        "load_and_save.py early_copy ddp", "saving", "untrained weights saved"
    ),
    "keys with a prefix": _slip("load_and_save.py prefix ddp", "loading", "keys not loaded"),
    "no key fits": _slip("load_and_save.py strangers 2", "loading", "keys not loaded"),
    "no modifier_rank": _slip("load_and_save.py gathered 3", "loading", "model copy not loaded"),
    "loaded too late": _slip("load_and_save.py late_load 2 bf16", "loading", "master copy not loaded"),
}


def record_faults(work: Path, faults: dict[str, Fault], device: str) -> dict[str, tuple[Finding, Finding]]:
    """This gives the findings on each fault and on its twin."""
    scripts: dict[str | None, dict[str, None]] = defaultdict(dict)
    for fault in faults.values():
        scripts[fault.release] |= dict.fromkeys(filter(None, [fault.first, fault.script]))
        scripts[fault.fixed_in] |= dict.fromkeys(filter(None, [fault.first, fault.twin or fault.script]))
    save_tiny_llama(work / "llama")
    folders = {}
    for release, own in scripts.items():
        cases = {str(number): script for number, script in enumerate(own)}
        recorded = record_all(work / str(release), cases, release, STALL_SECONDS, device)
        folders[release] = dict(zip(own, recorded.values(), strict=True))
    return {
        name: (
            compare(folders[fault.release][fault.script]),
            compare(folders[fault.fixed_in][fault.twin or fault.script]),
        )
        for name, fault in faults.items()
    }


def faults(device: str) -> pd.DataFrame:
    every = REAL | PLANTED
    with tempfile.TemporaryDirectory() as work:
        findings = record_faults(Path(work), every, device)
    return pd.DataFrame(
        {
            "case": name,
            "real": name in REAL,
            "detected": found.verdict in ("differs", "crashed") and found.has_failed(every[name].check),
            "right cause": every[name].is_named_in(found),
            "twin": twin.verdict,
            "said": found.summary.partition(". ")[0],
        }
        for name, (found, twin) in findings.items()
    )


def draw_life(seed: int) -> str:
    choose = random.Random(seed).choice
    front = ["trainer", "accelerate", "loop"][seed % 3]
    flags = f"--engine {choose(['ddp', 1, 2, 3, 3])} --accumulation {choose([1, 2, 3])} --seed {seed}"
    flags += choose(["", " --bf16"]) + choose(["", "", " --lora"])
    return f"{choose([1, 2, 2, 3])}:whole_life.py {front} ../llama {flags} --out ../out{seed}"


def record_lives(work: Path, lives: dict[str, str], device: str) -> dict[str, dict[str, Finding]]:
    """Each life is an unbroken run, and one that resumes from its checkpoint."""
    save_tiny_llama(work / "llama")
    cases = dict(lives) | {f"{name} resumed": f"{script} --resume" for name, script in lives.items()}
    folders = record_all(work / "lives", cases, device=device)
    return {
        name: {
            "unbroken": compare(folders[name]),
            "resumed": compare(folders[f"{name} resumed"]),
            "both": compare(folders[name], folders[f"{name} resumed"]),
        }
        for name in lives
    }


def correct(count: int, first_seed: int, device: str) -> pd.DataFrame:
    lives = {str(seed): draw_life(seed) for seed in range(first_seed, first_seed + count)}
    with tempfile.TemporaryDirectory() as work:
        findings = record_lives(Path(work), lives, device)
    rows: list[dict[str, Any]] = []
    for name, own in findings.items():
        for run, finding in own.items():
            passed = {check.name for check in finding.checks if check.result == "passed"}
            row = {"script": lives[name], "run": run, "verdict": finding.verdict, "summary": finding.summary}
            rows.append(row | {check: check in passed for check in CHECKS})
    return pd.DataFrame(rows)
