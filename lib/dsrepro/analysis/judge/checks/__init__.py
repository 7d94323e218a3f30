"""One file for each question that a verdict rests on. Open `gradient.py` first, and then `update.py`.

A check gives typed facts, and no sentences or verdicts. `judge/verdict.py` turns the facts into a verdict,
and the `judge/wording` files put them into words.

These checks measure errors, and `judge/assessment.py` runs them:

    data.py         Do the ranks read different samples, with labels that count?
    forward.py      Does the model compute with the current weights, and give the witness's loss?
    gradient.py     Is the optimizer given the mean over the batch, clipped as asked?
    update.py       Is the update the optimizer's formula, at the right learning rate?
    descent.py      The same, for LBFGS and for updates that a script writes by hand.
    replicas.py     Do the ranks still hold the same weights?
    loading.py      Does a resumed run go on from the state that was saved?

These look at events, which have no size. Each defines its own facts, and is called where the verdict is put
together: in `judge/verdict.py` and `experiments/streams.py` for our own loop, and in `analysis/watching` for
a watched command.

    collectives.py  Did the ranks of each group issue the same collectives?
    streams.py      Is each use of a buffer on two CUDA streams put in order?
    saving.py       Does what was written hold the trained weights?
    ending.py       Did each rank get to its end?
    raising.py      If a rank raised an error, why?

To add a check that measures:

1. Write a file here with a function that yields `Measurement`s. There is no base class. By convention,
   `in_step` takes a `JoinedStep` (one step that was recorded in detail) and `over_the_run` takes the whole
   run. `data.py` is the shortest example. Build each measurement with `worst_tensor` if rounding can affect
   it, or with `exact` if not. Yield one when all is well too: that is how a check passes. Yield nothing if
   the recording cannot tell, and the check is reported as not run.
2. Call it from `judge/assessment.py`: in `_StepJudge.judge`, or in `_judge_whole_run`.
3. List each quantity that it measures in `_QUANTITIES` in `judge/measurement.py`. A wholly new check also
   needs its name and question in `values/checks.py`.
4. Say in `judge/verdict.py` which quantities let the check pass, and word them in `judge/wording.py`.

If it needs something that is not recorded yet, add that to `contract/recording.py` and `worker/recorder`.
"""
