"""Finds races between a GPU's streams, on a CPU.

DeepSpeed is given streams and events that only keep track of who has waited for whom. Every operator still
runs at once, so the numbers stay right. Start with `probe.py`.

    probe.py     Gives DeepSpeed's accelerator those streams, and cuts the config's buckets to suit the model.
    tracker.py   Says of each operator which bytes it reads and writes, and on which stream.
    clocks.py    Has the streams and their vector clocks, and finds the uses that no wait puts in order.

docs/streams.md lists what is simulated, and what cannot be seen.
"""
