"""What can be shown of the CUDA path without a GPU."""

import json
import multiprocessing
import os
import subprocess
import sys

import pytest

from dsrepro import train
from dsrepro.launch.releases.install import install
from dsrepro.launch.servers import server_link
from support import BASE

# torch is made to claim a GPU. DeepSpeed is as released, and only imported.
IMPORT_ON_A_GPU = """
import json, sys, traceback, types
import torch, torch._dynamo, torch._inductor.compile_fx, torch.utils.cpp_extension
from dsrepro.worker import patches

torch.utils.cpp_extension.CUDA_HOME = sys.argv[2] or None
torch.cuda.is_available = lambda: True
torch.cuda.device_count = lambda: 1
torch.cuda.get_device_properties = lambda *device: types.SimpleNamespace(major=9, minor=0)
sys.modules["triton"] = None
sys.path.insert(0, sys.argv[1])
patches.import_deepspeed("cuda")
try:
    sys.modules["deepspeed"].ops.op_builder.FPQuantizerBuilder().load()
except Exception:
    failure = traceback.format_exc()
print(json.dumps([list(patches.applied.patches()), patches.cannot_import_unaided("cuda"), failure]))
"""


@pytest.mark.slow
@pytest.mark.parametrize(("release", "cuda_home"), [("0.16.2", ""), ("0.18.3", "/no/toolkit")])
def test_without_nvcc_a_release_imports_and_only_a_kernel_fails(release, cuda_home, tmp_path):
    ran = subprocess.run(
        [sys.executable, "-c", IMPORT_ON_A_GPU, install(release), cuda_home],
        env=os.environ | {"DS_ACCELERATOR": "cuda", "TORCH_EXTENSIONS_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert ran.returncode == 0, ran.stderr
    applied, scripts_need_patches, failure = json.loads(ran.stdout.splitlines()[-1])
    assert "import_without_nvcc" in applied
    assert scripts_need_patches
    assert "op_builder" in failure
    assert "CUDA_HOME" in failure or f"{cuda_home}/bin/nvcc" in failure


@pytest.mark.slow
def test_a_release_whose_setup_imports_torch_installs_without_nvcc(tmp_path, monkeypatch):
    monkeypatch.setenv("DSREPRO_CACHE", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "no toolkit"))
    monkeypatch.setenv("PIP_NO_CACHE_DIR", "1")
    assert (install("0.12.6") / "deepspeed/__init__.py").is_file()


# As CUDA's does, this driver answers only in the process that started it.
DRIVER_STARTS_IN_THE_FORK_SERVER = """
import os, sys

if "dsrepro.launch.servers.fork_server" in sys.orig_argv:
    from dsrepro.launch.machine import driver

    started_in = os.getpid()
    driver._driver_is_running = lambda: os.getpid() == started_in
"""


def report_start_method(training):
    training.watch = lambda: {"spawned": type(multiprocessing.current_process()).__name__ == "SpawnProcess"}


@pytest.mark.slow
def test_ranks_are_spawned_if_the_driver_started_before_a_fork(tmp_path, monkeypatch):
    run = BASE.but(hooks=[report_start_method], release="0.18.3")
    forked = train(run)
    (tmp_path / "sitecustomize.py").write_text(DRIVER_STARTS_IN_THE_FORK_SERVER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    server_link.close_all()
    try:
        spawned = train(run.but(steps=run.steps + 1))
    finally:
        server_link.close_all()
    assert spawned.finished, spawned.error
    assert [record.watched["spawned"].all() for record in (forked, spawned)] == [False, True]
    assert spawned.provenance["deepspeed"] == "0.18.3"
    assert spawned.steps["loss"].tolist()[:-1] == forked.steps["loss"].tolist()
