"""Holds a recording against what the config asks for, and against the witness if there is one.

Open `verdict.py` first. A recording goes through the files in this order:

    setup.py        What the run was meant to do: its batch, clipping, optimizer and schedule.
    joined.py       The ranks' shards, joined into whole tensors for each step.
    assessment.py   Takes each step through `checks/`, which has one file for each check.
    measurement.py  What a check gives: the error of one quantity in one step, in units of rounding.
    verdict.py      Compares those errors with the limits, and makes the `Finding`.
    wording*.py     The sentences of that finding.

All this runs in the caller's process, after the ranks have ended. It imports torch only to follow an
optimizer for which it has no formula.
"""
