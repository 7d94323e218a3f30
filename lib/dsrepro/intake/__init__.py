"""Turns what people give us into typed facts: pasted text into items, and a folder into a recording.

Nothing here runs or evaluates what it reads. Open `scanner.py` first: it shows each line to the readers.

    paste.py, items.py      `read`, and the items that it returns.
    lines.py                Decodes text into numbered lines, and recognizes comments and captions.
    blocks.py               Finds text in braces. configs.py makes items of it, config_file.py parses it,
                            and edits.py, with python_statements.py, notices when pasted Python changes it.
    shell.py                Finds launch commands, whose words launch_commands.py reads.
    training_arguments.py   Reads Trainer's arguments in YAML and Python. training_settings.py lists them.
    accelerate_settings.py  Reads accelerate's YAML.
    logs.py                 Reads Trainer's logs, and has the base class for engine_logs.py (DeepSpeed's).
    failures.py             Reads tracebacks, NCCL's time-outs and out-of-memory messages.
    versions.py             Reads `ds_report` and other package versions.
    mentions.py             Notes what is only named: the complaint, a ZeRO stage, a GPU, a model.
    recordings.py           Opens a folder that `watch` wrote. recording_lines.py validates its lines.

A reader is given lines through `feed`, where `number` is the line's number. It `is_open` while it is in the
middle of something that spans lines. Text that is cut off or ambiguous becomes an item with a `Problem`.
"""
