"""A pipeline's stages run other modules by design, so that is never why their collectives part."""

import pytest

from dsrepro.analysis.judge.checks.collectives import MismatchReason, compare
from dsrepro.contract.journal import PASS_MARK, Operation, ProcessGroup, Site
from dsrepro.values.journals import Collective, Journal

GROUP = ProcessGroup("0", (0, 1), "gloo")


def journal(module, size, dtype, call):
    site = Site(("<module> (train.py, line 9)", call), "script", is_engines=True)
    operation = Operation("broadcast", size, dtype, 1, 0)
    modules = [f"{PASS_MARK}Model", module]
    return Journal([Collective(1, 1, hash(operation), 1, GROUP, operation, site, "", modules, False, False)])


@pytest.mark.parametrize(
    ("call", "size", "dtype", "reason", "origin"),
    [
        ("deepspeed.PipelineEngine.train_batch", 2, "bfloat16", MismatchReason.UNEQUAL_TYPES, None),
        ("deepspeed.PipelineEngine.train_batch", 3, "float32", None, None),
        ("deepspeed.DeepSpeedEngine.step", 3, "float32", MismatchReason.OTHER_MODULES, "your_code"),
    ],
)
def test_other_modules_are_a_cause_only_outside_a_pipeline(call, size, dtype, reason, origin):
    journals = {0: journal("0", 2, "float32", call), 1: journal("4", size, dtype, call)}
    parting = compare(journals, None, was_signalled=False).parting
    assert (parting.reason, parting.origin) == (reason, origin)
