"""Shrinking, the script that it writes, and the audit's choice of set-ups."""

import ast
import json
import os
import subprocess
import sys
from itertools import product

import pytest
import torch

from cases import doubled_gradients
from dsrepro import BadInput, Finding, Record, Workload, check, own_release, shrink
from dsrepro.experiments.audit.groups import group
from dsrepro.experiments.audit.pairs import Combinations, pairs_in
from dsrepro.experiments.repro_script import NoScript, write_script
from dsrepro.launch.planning import plan
from dsrepro.launch.releases.install import install
from dsrepro.values.finding import Cause
from support import BASE, CONFIG, dsrepro, stage


@pytest.mark.slow
def test_check_writes_a_script_that_torchrun_fails_on_the_bad_release(tmp_path):
    clutter = {"wall_clock_breakdown": False, "zero_optimization": {"stage": 2, "reduce_bucket_size": 5000}}
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | clutter))
    options = ["--release", "0.18.2", "--device", "cpu", "--repro", "repro.py"]
    ran = dsrepro("check", "config.json", *options, cwd=tmp_path)
    assert ran.returncode == 1, ran.stderr
    assert "1 rank, accumulation 2, 1 step" in ran.stdout
    assert "fails on 0.18.2" in ran.stdout
    assert f"passes on {own_release()}" in ran.stdout
    script = (tmp_path / "repro.py").read_text()
    assert script.count("\n") < 80
    assert "dsrepro" not in script
    assert "bucket" not in script
    variables = os.environ | {"PYTHONPATH": str(install("0.18.2"))}
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--nproc_per_node",
        "1",
        "repro.py",
    ]
    failed = subprocess.run(
        torchrun, cwd=tmp_path, env=variables, capture_output=True, text=True, check=False
    )
    assert failed.returncode
    assert "DeepSpeed 0.18.2: the update is off by " in failed.stdout

    assert dsrepro("check", "config.json", *options, cwd=tmp_path).returncode == 2
    assert (tmp_path / "repro.py").read_text() == script


@pytest.mark.slow
def test_a_fault_that_needs_a_hook_gets_no_script():
    reproducer = shrink(check(stage(0, ranks=1, hooks=[doubled_gradients], steps=1)))
    assert reproducer.script is None
    assert "needs the hook doubled_gradients" in reproducer.summary


def test_agreement_cannot_be_shrunk():
    with pytest.raises(BadInput, match="that differs"):
        shrink(check(BASE))


def script_for(run, about="About."):
    (planned,) = plan([("run", run)])
    return write_script(Record(run, "finished", job=planned.job), about)


WARM_UP = {"scheduler": {"type": "WarmupLR"}, "gradient_clipping": 1.0}


@pytest.mark.parametrize(
    "run",
    [
        stage(3, precision="fp16", resume_at=2).with_config(WARM_UP),
        stage(1, pipeline_stages=2, resume_at=1),
        BASE.but(workload="traits", options={"trait": "tied"}),
    ],
)
def test_every_kind_of_script_is_short_and_needs_only_torch_and_deepspeed(run):
    script = script_for(run, 'a\nraise SystemExit\r"""')
    nodes = list(ast.walk(ast.parse(script)))
    imported = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    imported |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    assert {name.partition(".")[0] for name in imported} - sys.stdlib_module_names == {"torch", "deepspeed"}
    assert script.count("\n") < 80
    assert not any(isinstance(node, ast.Raise) for node in nodes)


def test_a_workload_that_needs_other_packages_gets_no_script():
    with pytest.raises(NoScript, match="imports transformers"):
        script_for(BASE.but(workload="transformer"))


def positional():
    data = torch.utils.data.TensorDataset(torch.randn(64, 4), torch.randint(2, (64,)))
    return Workload(torch.nn.Linear(4, 2), data)


def with_an_optimizer():
    data = torch.utils.data.TensorDataset(torch.randn(64, 4), torch.randint(2, (64,)))
    return Workload(torch.nn.Linear(4, 2), data, optimizer=torch.optim.Adafactor)


def test_a_script_names_the_workloads_fields_and_drops_none():
    assert "Workload(model=torch.nn.Linear(4, 2), train=data)" in script_for(BASE.but(workload=positional))
    with pytest.raises(NoScript, match="its own optimizer"):
        script_for(BASE.but(workload=with_an_optimizer))


def test_few_set_ups_cover_every_allowed_pair():
    factors = {name: range(3) for name in "abcde"}

    def allowed(setup):
        return setup["a"] or not setup["b"]

    every = [dict(zip(factors, levels, strict=True)) for levels in product(*factors.values())]
    combinations = Combinations(factors, allowed)
    chosen = combinations.cover()
    assert pairs_in(chosen) == pairs_in(filter(allowed, every))
    assert all(map(allowed, chosen))
    assert len(chosen) <= 18
    again = combinations.cover(done=chosen[1:], unlike=chosen[:1])
    assert pairs_in([*chosen[1:], *again]) == pairs_in(chosen)


def test_neither_an_error_nor_a_main_block_becomes_code(tmp_path):
    workload = tmp_path / "mine.py"
    workload.write_text("def make():\n    pass\n\nif __name__ == '__main__':\n    import wandb\n")
    script = script_for(BASE.but(workload=f"{workload}:make"), "bad encoding: nonsense")
    assert compile(script.encode(), "repro.py", "exec")
    assert "wandb" not in script


def test_the_audit_groups_by_the_defect_and_not_by_its_numbers():
    def groups(*faults):
        causes = [
            Cause(kind, what, "", True, None, frozenset(), print, shape) for kind, shape, what in faults
        ]
        return len(group([({}, Finding("", "differs", "", causes=[cause])) for cause in causes]))

    by_4 = ("scale", "accumulation", "the gradient is too small by a factor of 4")
    assert groups(by_4, ("scale", "accumulation", "from step 3, it is too small by a factor of 8")) == 1
    assert groups(by_4, ("scale", "ranks", by_4[2])) == 2
    assert groups(by_4, ("clipping", *by_4[1:])) == 2


def test_the_audit_groups_crashes_whatever_their_rank_and_sizes():
    def crash(rank, raised):
        record = Record(BASE, "crashed", f"Rank {rank}: {raised}", raised=raised, origin="deepspeed")
        return {}, Finding("", "crashed", record.error, records=[record])

    found = group([crash(0, "IndexError: 4."), crash(1, "IndexError: 16."), crash(0, "KeyError: 4.")])
    assert [(each.title, len(each.failures)) for each in found] == [
        ("crash: IndexError: 4", 2),
        ("crash: KeyError: 4", 1),
    ]
