"""What users hold: a run, what it measured, and what was found. Nothing here starts a process.

A `Run` says what to train, and training it gives a `Record`. A verb such as `check` gives a `Finding`. Start
with those three.

    run.py           `Run`, which refuses bad input as it is made.
    record.py        `Record`, and `Arms` for the records of one comparison.
    finding.py       `Finding`: a verdict with its summary and causes.
    checks.py        The checks behind a verdict, and the first divergence.
    non_finite.py    Where a run first has a NaN or an infinity.
    memory.py        Where a rank's memory went.
    recording.py     The ranks' lines, read back for the judge.
    journals.py      Each rank's collectives, and where it was last.
    watched.py       What is kept of a watched command, to be attached to a thread.
    mirrors.py       Changes that make the reference do what an engine is suspected of.
    release_name.py  How a version, a checkout or a commit of DeepSpeed is named.
    place.py         A line of source, and an excerpt of a change.
    format_1.py      Migrates what was stored in the first format.
"""
