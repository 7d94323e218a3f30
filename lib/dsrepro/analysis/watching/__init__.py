"""Judges a command that `dsrepro watch` recorded, and compares two such commands.

A watched script cannot be run again, so all that is said of it comes from its one recording. Open
`verdict.py` first.

    verdict.py     The judge's verdict on the steps, whose fault it is, and how the command ended.
    causes.py      Faults that would explain a difference.
    doubts.py      What a script may mean to do, but hardly ever does.
    loads_and_saves.py  The checks `loading` and `saving`.
    results.py     What is kept of the recording, to be attached to a thread.
    comparison.py  The finding on two commands, for which `parting.py` finds where they part.
    costs.py       Where time and memory go.
"""
