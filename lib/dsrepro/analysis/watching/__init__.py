"""The verdict on a watched command, what is kept of it, and how two of them compare."""
