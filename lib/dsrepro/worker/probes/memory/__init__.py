"""Follows every tensor's bytes, from the line that makes them until they are freed.

Start with `probe.py`, which finds the steps and phases of any training loop, and drives the rest.

    blocks.py    Logs each storage as it is made and freed, and learns what kind of tensor it holds.
    tally.py     Turns that log into peaks, a timeline and each step's growth.
    leaks.py     Names the variable that holds what grows, or an engine that should be gone.
    gathers.py   Counts how much of a ZeRO-3 model is gathered at once.
    reserve.py   Works out what torch's caching allocator would reserve for a hollow run.
    sides.py     Lets a CPU play both the device and the host. The streams probe uses it too.

docs/memory.md says what a user sees of it.
"""
