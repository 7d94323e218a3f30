"""What a DeepSpeed config, and Trainer's arguments beside it, ask for. Nothing here imports DeepSpeed.

A verdict holds a run against this reading of its config, so start with `recipe.py`.

    recipe.py      Turns a config into the `Recipe` that plain PyTorch follows.
    sections.py    The types and defaults of the keys that the recipe is made from.
    keys.py        Reads and writes dotted keys, and sorts all the other keys by what they can change.
    schedules.py   The learning rate and the loss scale that a recipe gives in each step.
    arguments.py   Joins Trainer's arguments with a config, which fills in its "auto".
    traps.py       Defaults that surprise people, or that have changed between releases.
"""
