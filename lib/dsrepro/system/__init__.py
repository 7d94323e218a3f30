"""What every other folder stands on. Nothing here takes part in a verdict, and each file reads alone.

    errors.py       The errors that are shown without a traceback. Open this first.
    files.py        Locks, writes that are whole or absent, and content hashes.
    cache.py        Where the cache is, and how a folder in it is made once.
    folders.py      Where the notebooks, their data and a pack are.
    privacy.py      Removes paths, host names and secrets from text that will be shared.
    shared_gpu.py   Lets several ranks use one GPU.
    wording.py      Numbers and lists in sentences.
    tables.py       Tables as HTML.
    explained.py    What Tab and Shift-Tab show of our classes in a notebook.

Ranks and `packing/visit.py` import from this folder, so this file imports nothing.
"""
