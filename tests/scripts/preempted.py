"""Notes each signal that it gets. The first makes it save, which takes a second, and another ends it."""

import os
import signal
import sys
import time
from pathlib import Path

rank = os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0"))
received = []


def on_signal(number, frame):
    received.append(signal.Signals(number).name)
    Path(f"signals{rank}").write_text(" ".join(received))
    if len(received) > 1:
        os._exit(1)


for each in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP):
    signal.signal(each, on_signal)
Path(f"ready{rank}").touch()
while not received:
    if Path("enough").exists():
        Path(f"went_on{rank}").touch()
        sys.exit(0)
    time.sleep(0.02)
time.sleep(float(os.environ.get("SAVING_SECONDS", 1)))
Path(f"saved{rank}").touch()
