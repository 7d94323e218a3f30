"""There is a file for each check. They give facts, which `judge/wording.py` puts into words."""
