"""Records one rank's steps, and changes nothing. `loop/recorded.py` and `watching/` tell it what happens."""
