"""Code from a cell reaches the ranks as it now is, or is refused by name."""

import importlib
import json
import math
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch

from dsrepro import BadInput, Workload, train
from dsrepro.launch.planning import plan
from dsrepro.launch.sending.source import find_code
from dsrepro.publish.kernels import Kernel
from dsrepro.publish.one_report import execute
from dsrepro.publish.parameters import read_notebook
from support import PLAIN, write_notebook

SAMPLES = Path(__file__).parent / "cells"
WAYS = ["cells", "script"]


def names_in(file):
    return [line[4:] for line in (SAMPLES / file).read_text().splitlines() if line.startswith("=== ")]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    @cache
    def of(way, file):
        command = [sys.executable, SAMPLES / "driver.py", way, SAMPLES / file, tmp_path_factory.mktemp(way)]
        variables = os.environ | {"PYTHONHASHSEED": str(WAYS.index(way))}
        return json.loads(subprocess.run(command, env=variables, stdout=subprocess.PIPE, check=True).stdout)

    return of


@pytest.mark.parametrize("name", names_in("sent.txt"))
def test_a_fresh_process_computes_what_the_cells_do(outcomes, name):
    outcome = outcomes("cells", "sent.txt")[name]
    assert "there" in outcome, outcome
    assert outcome["there"] == outcome["here"], outcome["source"]
    assert outcome["again"] == outcome["source"]


@pytest.mark.parametrize("name", names_in("sent.txt"))
def test_a_script_sends_the_same_source_as_the_cells(outcomes, name):
    assert outcomes("script", "sent.txt")[name] == outcomes("cells", "sent.txt")[name]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("message", names_in("refused.txt"))
def test_what_cannot_be_sent_as_it_is_is_named(outcomes, way, message):
    assert message in outcomes(way, "refused.txt")[message]["refusal"]


def test_code_that_was_not_patched_is_sent_as_it_was_written():
    width = 4

    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return 2 * x

    @torch.no_grad()
    def hook(training, by=1):
        # This comment travels too.
        return Twice, width

    assert find_code(hook).source.split("\n\n") == [
        "import torch",
        "class Twice(torch.autograd.Function):\n    @staticmethod\n    def forward(context, x):\n"
        "        return 2 * x",
        "width = 4",
        "@torch.no_grad()\ndef hook(training, by=1):\n    # This comment travels too.\n"
        "    return Twice, width",
    ]


class Scale:
    value = 1

    def of(self):
        return self.value


def scaled():
    data = torch.utils.data.TensorDataset(torch.ones(64, 1), torch.ones(64))
    return Workload(torch.nn.Linear(1, 1), data, loss=lambda outputs, _: 0 * outputs.sum() + Scale().of())


@pytest.mark.slow
def test_a_patch_on_an_importable_class_changes_the_run_until_it_is_undone(monkeypatch):
    def loss():
        return train(PLAIN.but(workload=scaled)).steps["loss"].iloc[0]

    assert loss() == 1
    with monkeypatch.context() as patch:
        patch.setattr(Scale, "value", 2)
        assert loss() == 2
        patch.setattr(Scale, "of", lambda self: 10 * self.value)
        assert loss() == 20
    assert loss() == 1


def test_an_edited_module_is_not_taken_for_a_patched_one(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    file = tmp_path / "edited_helpers.py"
    file.write_text("SCALE = 1\ndef hook(training):\n    return 1\n")
    module = importlib.import_module("edited_helpers")
    monkeypatch.setitem(sys.modules, "edited_helpers", module)

    def hook(training):
        return module.SCALE

    assert "return 1" in find_code(module.hook).source
    file.write_text("SCALE = 22\ndef hook(training):\n    return 22\n")
    assert "SCALE =" not in find_code(hook).source
    assert "return 22" in find_code(importlib.reload(module).hook).source


def first_loss(run):
    return train(run).steps["loss"].iloc[0]


def test_a_patch_on_torch_reaches_a_built_in_workload_until_it_is_undone(monkeypatch):
    usual = first_loss(PLAIN)
    with monkeypatch.context() as patch:
        patch.setattr(torch.nn.Linear, "forward", lambda self, x: 0 * x @ self.weight.T)
        patched = train(PLAIN)
        assert not train(PLAIN).from_store, "a patch may read anything"
    assert patched.steps["loss"].iloc[0] == pytest.approx(math.log(10)), "all ten logits are 0"
    assert "The ranks repeat what the calling process changed: Linear.forward." in patched.notes
    assert first_loss(PLAIN) == usual != pytest.approx(math.log(10))


PATCHES_DEEPSPEED = """
import deepspeed
from dsrepro import Run, check

run = Run(config={"train_batch_size": 4, "optimizer": {"type": "SGD", "params": {"lr": 0.1}}}, steps=2)
original = deepspeed.DeepSpeedEngine.backward
deepspeed.DeepSpeedEngine.backward = lambda self, loss: original(self, loss / 2)
patched = check(run, causes=False, device="cpu")
deepspeed.DeepSpeedEngine.backward = original
undone = check(run, device="cpu")
print(patched.verdict, patched.origin, undone.verdict, repr(undone.records[0].job.prelude))
"""


@pytest.mark.slow
def test_a_scripts_patch_on_deepspeed_is_judged_and_not_put_on_deepspeed(tmp_path):
    (tmp_path / "script.py").write_text(PATCHES_DEEPSPEED)
    ran = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True, check=True)
    assert ran.stdout.splitlines()[-1] == "differs None agrees ''"


IN_A_FILE = """
import torch
from dsrepro import Workload

def constant():
    import scales
    data = torch.utils.data.TensorDataset(torch.ones(64, 1), torch.ones(64))
    return Workload(torch.nn.Linear(1, 1), data, loss=lambda outputs, _: 0 * outputs.sum() + scales.SCALE)
"""


def test_a_patch_on_a_helper_reaches_a_workload_in_a_file(tmp_path, monkeypatch):
    (tmp_path / "scales.py").write_text("SCALE = 1\n")
    (tmp_path / "work.py").write_text(IN_A_FILE)
    monkeypatch.syspath_prepend(tmp_path)
    # A file that is younger than this process is known to be unedited only by its compiled copy.
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.setattr(importlib.import_module("scales"), "SCALE", 5)
    assert first_loss(PLAIN.but(workload=f"{tmp_path}/work.py:constant")) == 5


def test_another_default_dtype_is_refused():
    torch.set_default_dtype(torch.float64)
    try:
        with pytest.raises(BadInput, match=r"default dtype is torch\.float64"):
            train(PLAIN)
    finally:
        torch.set_default_dtype(torch.float32)


def watch_matmul_precision(training):
    training.watch = lambda: {"is high": torch.get_float32_matmul_precision() == "high"}


def test_the_precision_of_matrix_products_reaches_the_ranks():
    torch.set_float32_matmul_precision("high")
    try:
        record = train(PLAIN.but(hooks=[watch_matmul_precision]))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert record.watched["is high"].all()


ORDINARY = """
import os, sys, warnings
import pandas as pd
import torch
from dsrepro import Run
from dsrepro.launch.planning import plan

pd.options.display.max_rows = 5
os.environ["MINE"] = "1"
sys.path.append("elsewhere")
warnings.showwarning = lambda *arguments: None
torch.manual_seed(0)
torch.set_grad_enabled(False)
model = torch.nn.Linear(1, 1)
model.weight.data = torch.ones(1, 1)

originals = torch.nn.GELU, torch.nn.functional.gelu
torch.nn.GELU = torch.nn.ReLU
torch.nn.functional.gelu = torch.relu
torch.nn.GELU, torch.nn.functional.gelu = originals

def show():
    print(repr(plan([("", Run(config={"train_batch_size": 4}, device="cpu"))])[0].job.prelude))

show()
"""


def test_ordinary_statements_and_undone_patches_are_not_sent_and_a_switch_of_torchs_is(tmp_path):
    switch = "torch.backends.cudnn.benchmark = True\nshow()"
    notebook = read_notebook(write_notebook(tmp_path / "ordinary.ipynb", ORDINARY, switch))
    executed, failure = execute(notebook, {}, tmp_path / "executed.ipynb", Kernel())
    assert failure is None
    ordinary, switched = (cell.outputs[0]["text"] for cell in executed.cells[-2:])
    assert ordinary.strip() == "''"
    assert "cudnn.benchmark = True" in switched


def test_a_patch_that_cannot_be_sent_is_named_for_a_built_in_workload(monkeypatch):
    scale = torch.ones(1)
    monkeypatch.setattr(torch.nn.GELU, "forward", lambda self, x: scale * x)
    with pytest.raises(BadInput, match="'scale' is a Tensor"):
        plan([("", PLAIN)])


MODEL = """
import dataclasses
import torch
from dsrepro import Run, Workload, train

@dataclasses.dataclass
class Config:
    shift: float = 1

class Net(torch.nn.Linear):
    scale = 1

    def forward(self, x):
        return 0 * super().forward(x) + self.scale * torch.nn.Identity()(x)

def constant():
    data = torch.utils.data.TensorDataset(torch.ones(64, 1), torch.ones(64))
    return Workload(Net(1, 1), data, loss=lambda outputs, _: outputs.mean() + Config().shift)

run = Run(workload=constant, engine="pytorch", device="cpu", steps=1, config={"train_batch_size": 4})
"""


@pytest.mark.slow
def test_patches_in_a_real_kernel_reach_the_ranks(tmp_path):
    show = "print(train(run).steps['loss'].iloc[0])"
    edits = [
        MODEL,
        "Net.scale = 3",
        "original = Net.forward\nNet.forward = lambda self, x: 2 * original(self, x)",
        "@dataclasses.dataclass\nclass Config:\n    shift: float = 100",
        "torch.nn.Identity.forward = lambda self, x: -x",
    ]
    cells = [cell for edit in edits for cell in (edit, show)]
    notebook = read_notebook(write_notebook(tmp_path / "patches.ipynb", *cells))
    executed, failure = execute(notebook, {}, tmp_path / "executed.ipynb", Kernel())
    assert failure is None
    outputs = [cell.outputs for cell in executed.cells if cell.source == show]
    assert [float("".join(out["text"] for out in each)) for each in outputs] == [2, 4, 7, 106, 94]
