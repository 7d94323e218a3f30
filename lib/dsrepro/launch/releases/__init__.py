"""Finds and installs DeepSpeed releases, checkouts and commits, each in a folder of its own.

Open `install.py` first. It gets published versions through `index.py`, which runs pip, and the source of a
user's clone through `checkout.py`, which runs git. The installed DeepSpeed is never changed: a release's
folder is put first on the ranks' import path.
"""
