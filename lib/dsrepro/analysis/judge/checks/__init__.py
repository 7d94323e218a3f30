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

A failed measurement is taken for a fault of the engine's, so measure only what plain PyTorch always gets
right: a comparison with its result, or an invariant that it keeps. Something that plain PyTorch would do too,
such as dividing the loss twice, is no check. Make that a doubt, in `analysis/watching/doubts.py`.

To add a check that measures:

1. Write a file here with a function that yields `Measurement`s. There is no base class. By convention,
   `in_step` takes a `JoinedStep` (one step that was recorded in detail, see `judge/joined.py`) and
   `over_the_run` takes the whole run. `data.py` is the shortest example, and `replicas.py` one that reads
   weights. Build each measurement with `worst_tensor` if rounding can affect it, or with `exact` if not.
   Yield one when all is well too: that is how a check passes. Yield nothing if the recording cannot tell,
   and the check is reported as not run.
2. Call it from `judge/assessment.py`: in `_StepJudge.judge`, or in `_judge_whole_run`.
3. List each quantity that it measures in `_QUANTITIES` in `judge/measurement.py`, after those that could
   cause it to be wrong, since a summary leads with the first. If you only add a quantity to an existing
   check, go on to step 6.
4. Give the check its name and its `CheckWords` in `values/checks.py`. List it above and in docs/method.md.
5. In `_PASSES_BY` in `judge/verdict.py`, say which quantities must have been measured for it to pass. In
   `judge/wording.py`, say what it covered in `scope`, and why it may not have run in `why_not_run`. Where a
   setting is judged by switching it off, it is not run unless `checks_carried_over` keeps it.
6. Word a failed measurement in `judge/wording.py`: in `_CLAUSES` if it is exact, and else in `describe`.
7. Say whose fault a failure is. `check` finds that out by more runs (`analysis/origin.py`), and gives
   `cannot_test` if plain PyTorch fails your check too. `watch` cannot run anything again. Unless the quantity
   is in `SEEN_CAUSES` in `analysis/watching/causes.py`, it blames DeepSpeed, or with no DeepSpeed gives
   `cannot_test`.
8. Plant the fault with a hook, as tests/test_planted_faults.py does. `record_runs` in
   benchmarks/under_watch.py records the same run as `watch` would. The tests that name every check's result,
   in test_checks.py, test_recordings.py and test_differences.py, need the new name.

If it needs something that is not recorded yet, add that to `contract/recording.py` and `worker/recorder`.
"""
