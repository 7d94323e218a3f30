"""The types that cross between processes: what the caller asks of the ranks, and what they write back.

The ranks may run in another interpreter, so what crosses is plain data. To follow a verdict, start with
`recording.py`, which describes what the judge gets to see of a step.

    job.py         What a run of our own loop is asked to do, and what each engine can do.
    results.py     What each rank of our own loop hands in: a row for each step, its scores, and more.
    recording.py   The lines that each rank writes: a header, and one for each step.
    grid.py        Which sums and single elements stand for a tensor, and in which steps they are read.
    arithmetic.py  The formulas of Adam and SGD, and the limits on rounding error.
    witness.py     What the second model, in plain PyTorch, makes of the recorded steps.
    journal.py     Each rank's collectives, and where it is when it stalls.
    weights.py     What was loaded and saved.
    failure.py     What a rank that fails leaves behind.
    folder.py      The files in the folder of a watched command.
    probes.py      What the probes keep of each step, such as fingerprints of the weights.
    memory.py      Where a rank's memory goes.
    cards.py       The table of GPUs.
"""
