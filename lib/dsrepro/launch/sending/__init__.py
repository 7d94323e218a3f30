"""Turns a live function into source that makes it again in the ranks.

Ranks are other processes, perhaps of another Python, and the same source is hashed for the store and copied
into `repro.py`. So a workload or hook is not pickled. It is written out as readable source, with the globals,
closures, classes and patches that it needs.

Open `source.py` first, which planning calls, and then `bundle.py`, which gathers the statements. The others
each answer one of its questions:

    statements.py   Which statement made this function or class, and can the ranks just import it?
    forms.py        How can that statement be rewritten to stand alone?
    values.py       Which expression gives this value, and is the rebuilt one the same?
    patches.py      What has the caller changed in imported modules?

Throughout, the *live* object is the caller's, and its *twin* is what running the source makes.
"""
