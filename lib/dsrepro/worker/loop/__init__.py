"""Our own training loop, and the engines that it drives. Open `steps.py` first.

Each file uses only those below it:

    steps.py          The loop: takes each step, scores held-out data, and gives the rank's results.
    recorded.py       Takes the replayed steps under the recorder, and leaves weights for the witness.
    probing.py        Chooses the probes that the job asks for.
    fingerprints.py   The probe that notes where a step leaves the weights, for comparing two runs.
    engines/          One adapter for each way of training, such as DeepSpeed, DDP or Trainer.
    resuming.py       Saves a checkpoint and takes the run up from it.
    training.py       `Training`, which builds the engine, runs forward passes, and is given to hooks.
    engine.py         The abstract `Engine`, which is all that the loop knows of an engine.
    trainer_rules.py  What Trainer's arguments ask for, in plain PyTorch.
    rank_state.py     The model, samples and seeds, which are the same under every engine.
"""
