"""Takes dsrepro to a machine that has torch and no network, such as a GPU node.

A pack is a folder with everything that such a machine lacks, and a visit is a series of short jobs there.

    gather.py         Fills a pack, where there is a network. Open this first.
    install.py        Installs from the pack, on the other machine.
    visit.py          Installs, and then runs checks, tests and reports until the job's time is up.
    logbook.py        Keeps the state of each of a visit's steps, so that the next job can go on.
    logged_tests.py   Makes each test a step in that logbook.

`install.py`, `visit.py` and `logbook.py` run before anything is installed, on the standard library alone.
"""
