"""Holds a recording against what was asked for, and the witness if there is one. It needs no torch."""
