"""The verbs that run things: `train`, `check`, `watch`, `bisect`, `shrink`, `time_steps` and `memory`.

A verb decides which runs to make, has `launch` start them, and hands their records to `analysis`, which
turns them into a `Finding`. To follow a verdict, open `checking.py` first. Its runs are made by `runs.py`.

    train, time_steps, count_work   runs.py
    check                           checking.py, which goes through switching.py to replaying.py, and adds
                                    streams.py. With a base, gate.py keeps only what is new.
    watch, compare                  watching.py. Notebooks call it through watched_script.py.
    bisect, sweep                   searching.py follows one of the answers in judges.py, and locating.py
                                    finds the changed lines behind it.
    shrink                          reproducing.py, for which repro_script.py writes repro.py.
    memory                          predicting.py. real_size.py makes its run, and unstated.py fills in what
                                    the caller left out. model_configs.py reads the model's config.json.
    export_checkpoint               exporting.py
    the audit of a release          audit/
    the triage of a thread          triage/ reads it. complaints.py, pasted_runs.py and pasted_memory.py run
                                    what it describes.
"""
