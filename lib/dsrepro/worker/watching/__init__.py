"""Follows a stranger's training script from inside its processes, and changes nothing in it.

The script does not know that it is watched, so nothing tells us where a step begins. We put taps (wrappers
that call the original) around functions of torch and DeepSpeed, and work the steps out from their calls.
Open `watcher.py` first. This is the way from the start of a process to a written line:

    start.py           is the command's `sitecustomize.py`, so every Python of the command runs it.
    arming.py          waits until the script imports torch or DeepSpeed, and then installs the taps.
    on_torch.py        taps calls of modules, backward passes, clipping and `optimizer.step()`.
    on_deepspeed.py    taps the engine's `__init__`, `forward`, `backward` and update.
    watcher.py         hears from the taps. At the first backward pass it finds what is being trained
                       (training.py), and gives that a follower. optimizers.py helps if there are several.
    follower.py        begins a step at a backward pass, ends it at the update, and drives `worker/recorder`.
                       It gets the first line from header.py, the batches and outputs from passes.py, and the
                       factor that the engine put on the loss from scaling.py.
    writer.py          appends each line to the rank's file. `analysis/judge` reads those afterwards.

Other lines are written beside the steps:

    on_files.py        taps loading and saving, for loads.py and saves.py. Both read tensors with copies.py.
    errors.py          describes the error that ended a rank, from the stack frames that frames.py reads.
    threads.py         has the heartbeat by which `watch` notices a stall, and a sampling profiler.

Three rules hold in all of it:

- Never raise into the script. A fault of ours stops the recording, and training goes on (`Watcher.guard`).
- Wait for the device once in a step, after the update. Until then, capture values in a `transfers.Reading`.
  docs/watching.md lists the few cases that wait more often.
- Keep nothing alive that the script has let go of. That is why so many references here are weak.
"""
