"""Speed and memory, each beside its target. Run it with nothing else on the machine."""

import argparse
import compileall
import os
import sys
import tempfile
from pathlib import Path

import attributing
import fast_step
import launching
import locating
import predicting
import recording
import reporting
import timing_verdicts
import watching
from dsrepro.launch.machine.environment import PACKAGE
from dsrepro.system.cache import cache_folder
from measuring import SHARED

BENCHMARKS = {
    "sweep": launching.sweep,
    "check": launching.check_command,
    "streams": launching.streams_in_check,
    "scaling": launching.scaling,
    "gpt2": launching.gpt2,
    "recording": recording.overhead,
    "timing-1": lambda: timing_verdicts.verdicts(ranks=1),
    "timing-2": lambda: timing_verdicts.verdicts(ranks=2),
    "reports": reporting.quick_reports,
    "audit": reporting.quick_audit,
    "watch": watching.cost,
    "fast": fast_step.cost,
    "waits": fast_step.waits,
    "life": watching.cost_over_a_life,
    "stall": watching.stalls,
    "compare": watching.pairs,
    "attachment": watching.attachments,
    "predicted": predicting.against_real_runs,
    "predicted-gpu": predicting.against_a_gpu,
    "real-size": predicting.real_size,
    "offload": predicting.offload_regression,
    "attribute": attributing.named_every_time,
    "where": locating.real_defects,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"Any of {', '.join(BENCHMARKS)}.")
    names = parser.parse_args().names or list(BENCHMARKS)
    if unknown := set(names) - BENCHMARKS.keys():
        parser.error(f"there is no benchmark {', '.join(sorted(unknown))}")
    compileall.compile_dir(PACKAGE, quiet=1)  # As pip does when it installs the package.
    kept = {name: cache_folder(name) for name in SHARED}
    missed = 0
    for name in names:
        # Each starts from an empty store, and shares the rest of the user's cache.
        with tempfile.TemporaryDirectory() as cache:
            for kind, folder in kept.items():
                Path(cache, kind).symlink_to(folder)
            os.environ["DSREPRO_CACHE"] = cache
            for met, line in BENCHMARKS[name]():
                print(f"{name:<10} {'met   ' if met else 'MISSED'} {line}", flush=True)
                missed += not met
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
