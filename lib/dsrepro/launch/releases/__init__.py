"""Finds and installs DeepSpeed releases, checkouts and commits, each in a folder of its own."""
