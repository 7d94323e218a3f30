"""Functions of Records."""
