"""The `dsrepro` command: it parses the arguments, calls the library, and prints the answer.

Open `commands.py` first, which has one function for each command. `shared.py` has the options that several
commands take, and decides what is printed and with which exit code. `upkeep.py` has `cache` and `pack`.
"""

from dsrepro.cli.commands import main

__all__ = ["main"]
