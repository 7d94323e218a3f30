"""Draws conclusions from what runs have recorded.

Nothing here starts a run. A function that needs another one is given a function that runs it.

    judge/        Did the engine train as the config says? Start here, with `verdict.py`.
    origin.py     Whose fault is a crash or a difference?
    control.py    Can a result on another release be trusted, under our patches for it?
    causes/       Which fault would give the difference that was measured?
    races.py      Adds the check `streams` to a verdict.
    watching/     The verdict on a command that `dsrepro watch` recorded.
    difference/   At which step do two runs part?
    where.py      Which changes between two DeepSpeeds may lie behind that?
    attribution/  Which functions make one run slower than another?
"""
