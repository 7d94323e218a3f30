"""What a notebook calls to gather its findings and reach a verdict on a thread.

Open study.py first: it says how a notebook's calls become a result. `publish/` makes a report of that.

    study.py      `Study`, with its claims and `conclude`.
    sections.py   The parts of the result that follow from the runs alone: Loss, Accuracy, Timing, Memory,
                  and the conditions under which they ran.
    words.py      `Words`, which fills in a report's sentences from `data/NUMBER.toml`.
    cells.py      Follows a live notebook's cells, so that no verdict rests on a stale or failed one.
    paste_box.py  The box into which the triage notebook's thread is pasted.
"""
