"""Runs in, Records out: this folder starts the processes of a run, and reads what they leave behind.

    Run
     |  planning.py             chooses a device (machine/), installs the release (releases/) and turns
     v                          the workload and hooks into source (sending/)
    Plan, which holds the Job
     |  reuse.py, store.py      answer at once if an earlier run may stand for this one
     |  runner.py, slots.py     otherwise wait for free cores or GPUs
     v
    servers/server_link.py      writes the Job into a new scratch folder
     |  servers/fork_server.py  has imported torch, and forks one server for each DeepSpeed release
     |  servers/agent.py        is forked for each job, and starts the ranks as torchrun would
     v
    the ranks (dsrepro.worker)  train, and write their results or errors into that folder as JSON
     |  outcome.py              reads the folder, and says which rank failed first if one did
     v
    Record                      which reuse.py keeps if the run finished

Open `planning.py` first, and then `runner.py`. Nothing here judges a run's numbers: `dsrepro.analysis` does.

`dsrepro watch` takes another way, since it runs the user's own command. That starts in `command.py`, with
`signals.py` to pass signals on, `stalls.py` to notice a hang, and `warm/` to spare our own scripts the slow
imports. `pruning.py` lists and clears the cache.
"""
