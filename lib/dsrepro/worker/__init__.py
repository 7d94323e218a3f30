"""What runs inside a rank. It imports only the standard library, torch and what the run needs.

A rank may run in another interpreter than the caller, with Python 3.10 and an older torch. Open `main.py`
first for a run of our own, and `watching/` for a user's script.

    main.py              Sets a rank's process up, trains, and writes the results.
    loop/                Our training loop, with one file for each engine.
    watching/            Finds the steps of a user's script.
    recorder/            Makes a line of each step, for either of those two, and changes nothing.
    witness.py           Repeats recorded steps in plain PyTorch, from the engine's weights.
    hooks.py             Mirrors and remedies, with which a suspected cause is tested.
    failure.py           Says why a rank failed, and in whose code.
    probes/              Time, counts, memory, streams and the lines that run.
    patches/             What other releases need in order to run here.
    hollow.py            Tensors with a size and no values, for predicting memory.

The other files are helpers that these share.
"""
