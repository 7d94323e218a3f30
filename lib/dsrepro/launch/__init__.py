"""Runs in, Records out: devices, processes, and the store of finished runs."""
