"""Judges by difference: two runs go in, and the first step at which they part comes out.

This serves where plain PyTorch cannot be the reference, as for autocast or for DeepSpeed's own MoE gate.
Neither run has to be the right one. Open `comparison.py` first, which measures the gaps between the runs.
`finding.py` turns those into sentences, a table and checks. docs/differences.md gives the limits.
"""
