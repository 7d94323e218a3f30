"""Starts Pythons that have their slow imports behind them, by forking servers that have made those."""
