"""Finds out why a run differs from plain PyTorch, once the judge has said that it does.

Open `explain.py` first. It asks the other files for suspects, and tests each by experiment.

    suspect.py      What a suspect is, and the helpers that build and word one.
    state.py        Suspects in the state that a run starts or resumes from, and in its forward pass.
    gradient.py     Suspects in the gradient: lost micro-batches, a wrong scale, wrong clipping.
    accounting.py   The least-squares fit that those rest on.
    schedule.py     Suspects in the learning rate.
    update.py       Suspects in the optimizer.
    known.py        The table of known defects, which only adds a link afterwards.
"""
