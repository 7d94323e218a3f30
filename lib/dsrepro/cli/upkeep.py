"""The commands that look after files and train nothing: `cache list`, `cache prune` and `pack`.

`launch/pruning.py` knows what the cache holds, and `packing/gather.py` fills a pack. `commands.py` adds these
commands to the application.
"""

import json
import sysconfig
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from dsrepro.cli.shared import AsJson, say

cache_commands = typer.Typer(help="List or prune the cache.", no_args_is_help=True, rich_markup_mode=None)
Kinds = Annotated[
    list[str] | None, typer.Argument(help="runs, releases, kernels, downloads, images, forms or scratch.")
]


@cache_commands.command("list")
def list_entries(
    kinds: Kinds = None,
    as_json: AsJson = False,
) -> None:
    """Show how much each kind takes and, for the kinds that are named, each entry."""
    from dsrepro.launch import pruning

    entries = list(pruning.entries(kinds or ()))
    if as_json:
        print(json.dumps({"format": 1, "entries": list(map(asdict, entries))}, default=str))
        return
    if kinds:
        for entry in entries:
            line = f"{entry.bytes / 1e6:9.2f} MB {entry.days:5.0f} days  {entry.path.name}  {entry.about}"
            say(line.rstrip())
    for kind in kinds or pruning.KINDS:
        sizes = [entry.bytes for entry in entries if entry.kind == kind]
        print(f"{kind:<10} {len(sizes):6} entries {sum(sizes) / 1e6:10.1f} MB")


@cache_commands.command()
def prune(
    kinds: Kinds = None,
    older_than: Annotated[float | None, typer.Option(metavar="DAYS", help="0 removes everything.")] = None,
) -> None:
    """Remove what is damaged or unfinished, and with --older-than what has not been used."""
    from dsrepro.launch import pruning

    removed = pruning.prune(kinds or (), older_than)
    size = sum(entry.bytes for entry in removed)
    print(f"Removed {len(removed)} entries, {size / 1e6:.1f} MB.")


def pack(
    folder: Annotated[Path, typer.Argument(help="A new folder, or an earlier pack.")],
    names: Annotated[
        list[str] | None, typer.Argument(help="Issue numbers, or test-gpu. Default: all.")
    ] = None,
    python_version: Annotated[
        str | None, typer.Option(help="The other machine's, such as 3.12. Default: this one's.")
    ] = None,
    also: Annotated[
        list[str] | None, typer.Option(help="A stock package that it lacks, such as scikit-learn.")
    ] = None,
) -> None:
    """Gather what the quick reports and the GPU tests need on a machine with torch and no network."""
    from dsrepro.packing.gather import gather

    gather(folder, names or [], python_version or sysconfig.get_python_version(), also or [])
    size = sum(path.stat().st_size for path in folder.expanduser().rglob("*"))
    say(f"Packed {size / 1e6:.0f} MB. Copy {folder} to the other machine, and name it there in DSREPRO_PACK.")
