"""Runs each sample as cells or as a script, and what is sent from it in a process that never saw it.

Usage: driver.py cells|script SAMPLES FOLDER. Prints a JSON object with the outcome of each sample.
"""

import json
import multiprocessing
import os
import runpy
import sys
import traceback
from pathlib import Path

import torch

from dsrepro import BadInput
from dsrepro.launch.sending.source import find_code
from dsrepro.worker.loop.training import load_function


def samples(path):
    return dict(sample.split("\n", 1) for sample in Path(path).read_text().split("=== ")[1:])


def send(work):
    try:
        code = find_code(work)
    except BadInput as error:
        return {"refusal": str(error)}
    return {"code": code, "source": code.source, "again": find_code(work).source, "here": repr(work())}


def as_cells(text, folder):
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}), ipython_dir=folder)
    for cell in text.split("---\n"):
        shell.run_cell(cell, store_history=True).raise_error()
    return send(shell.user_ns["work"])


def as_script(text, folder):
    script = Path(folder, f"script{os.getpid()}.py")
    script.write_text(text.replace("---\n", "") + "OUTCOME = SEND(work)\n")
    return runpy.run_path(str(script), {"SEND": send}, run_name="__main__")["OUTCOME"]


def as_a_rank(code):
    # Twice, as for a workload and a hook that both carry a patch.
    load_function(code)
    return {"there": repr(load_function(code)())}


def in_a_fork(function, *arguments):
    receiver, sender = multiprocessing.Pipe(duplex=False)
    if not (child := os.fork()):
        try:
            sys.stdout = sys.stderr
            sender.send(function(*arguments))
        except BaseException:
            sender.send({"error": traceback.format_exc()})
        os._exit(0)
    sender.close()
    outcome = receiver.recv()
    os.waitpid(child, 0)
    return outcome


if __name__ == "__main__":
    import IPython.core.interactiveshell  # noqa: F401  Imported once, before the forks.

    torch.set_num_threads(1)
    how, path, folder = sys.argv[1:]
    outcomes = {}
    for name, text in samples(path).items():
        outcomes[name] = outcome = in_a_fork(as_cells if how == "cells" else as_script, text, folder)
        if "code" in outcome:
            outcome |= in_a_fork(as_a_rank, outcome.pop("code"))
    print(json.dumps(outcomes))
