"""Measures what a rank does beside its arithmetic: time, work, memory and the order of streams.

`loop/probing.py` turns a job's fields into probes for our own loop. `contract/probes.py` and
`contract/memory.py` have the types of what they report.

    timer.py          How long did each phase of a step take?
    counts.py         Which operators and collectives ran, and which of DeepSpeed's lines?
    tracer.py         Under which of DeepSpeed's functions did that work run?
    peaks.py          In which module did a NaN or an infinity first appear?
    memory/           Which tensors are alive, and which line made each?
    streams/          Could two of a GPU's streams use one buffer at once?
    calls.py          Helpers that wrap modules and functions, and read an operator's arguments.
    lines.py          The line of source behind an operator, for memory/ and streams/.

Take care when editing. The tracer counts every Python call in a step, including those of the timer and of our
wrappers, and the memory probe counts a tensor for as long as any variable refers to it.
"""
