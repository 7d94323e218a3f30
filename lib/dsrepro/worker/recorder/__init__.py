"""Records what one rank's training steps do to the numbers, without changing the training.

Two drivers tell the recorder what happens: `loop/recorded.py` for our own loop, and `watching/follower.py`
for a watched script. `contract/recording.py` describes what is written, and `analysis/judge` reads it.

    recorder.py  Start here. `Recorder` makes one line of JSON for each step.
    terms.py     Reads each micro-batch's gradient as autograd makes it.
    shards.py    Finds this rank's shards of the master weights.
    masters.py   Reads those, and the rest of the optimizer.
    sketches.py  Reduces a tensor to a few sums or single elements, on its own device.
    journal.py   Writes down each collective before it is issued, to explain a hang.
    stack.py     Says which of the script's and the libraries' functions a thread is in.
"""
