"""Starts Pythons that have their slow imports behind them, by forking servers that have made those.

    stand_in.py --socket--> root -> new Python -> torch -> transformers -> DeepSpeed -> the fork
                            (all of these are server.py)

A small process, the stand-in, takes the place of `python` in a command. It has a server fork, and then passes
signals on and ends as the fork does. Open `stand_in.py` first, and then `server.py`. `link.py` starts the
root, `messages.py` has the requests, and `scripts.py` plans the forks for our own watched scripts. This works
only on Linux, and is used only for the CPU.
"""
