"""Finds where one set-up does more work than another: two traced runs go in, and functions come out.

Open `finding.py` first, which builds the answer from counts and from the clock. `rises.py` finds the counts
that grew and the functions to blame. `counts.py` has the totals that a search over releases follows.
docs/time.md describes the method.
"""
