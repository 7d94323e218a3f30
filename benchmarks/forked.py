"""Records many scripts quickly: torch and DeepSpeed are imported once, and each case's ranks are forked.

On a GPU they are spawned, several cases at once. The recorder is the one that `watch` puts into a command.
Only the launcher is left out.
"""

import json
import multiprocessing
import os
import runpy
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from multiprocessing.connection import wait
from pathlib import Path

from dsrepro.contract.folder import MANIFEST, PRIVATE, WatchOrder
from dsrepro.launch.command import DEFAULT_STALL_SECONDS, POLL_SECONDS, new_manifest, start_folder
from dsrepro.launch.machine import devices
from dsrepro.launch.releases.install import install
from dsrepro.launch.stalls import StallWatch
from dsrepro.values.journals import read_pulses

SCRIPTS = Path(__file__).parents[1] / "tests/scripts"
START_SECONDS = 120
UNWATCHED = "unwatched"
ORDER: WatchOrder = {
    "steps": None,
    "release": None,
    "ends_with": None,
    "records": True,
    "memory": False,
    "stall": DEFAULT_STALL_SECONDS,
    "shared_gpus": [],
}


def record_all(
    folder: Path,
    cases: Mapping[str, str],
    release: str | None = None,
    stall: float = 120,
    device: str = "cpu",
) -> dict[str, Path]:
    """Each case is a script's name with its arguments, after `N:` if it has N ranks and not two.

    One whose name begins with `UNWATCHED` gets only the patches. One that makes no progress for `stall`
    seconds is ended.
    """
    imports = [str(install(release))] if release else []
    variables = {
        "PYTHONPATH": os.pathsep.join([*imports, os.environ.get("PYTHONPATH", "")]).rstrip(os.pathsep)
    }
    variables |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    if device == "cpu":
        variables |= {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    else:
        variables[devices.RANKS_PER_GPU] = str(devices.MOST_RANKS_PER_GPU)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "output.txt").open("a") as log:
        command = [sys.executable, __file__, str(folder), json.dumps(dict(cases)), str(stall), device]
        subprocess.run(command, env=os.environ | variables, stdout=log, stderr=log, cwd=folder, check=True)
    return {name: folder / name for name in cases}


def added_waits(folder: Path, cases: Mapping[str, str]) -> dict[str, list[list[str]]]:
    """For each case and step, these are the waits for the second device that it has only when watched.

    Each script leaves all its waits in the file that is added to its arguments.
    """
    both = {prefix + name: case for name, case in cases.items() for prefix in ("", UNWATCHED)}
    files = {name: f"waits{number}.json" for number, name in enumerate(both)}
    record_all(folder, {name: f"{case} {files[name]}" for name, case in both.items()})
    waits = {name: json.loads((folder / file).read_text()) for name, file in files.items()}
    return {name: list(map(_without, waits[name], waits[UNWATCHED + name])) for name in cases}


def _without(waits: list[str], others: list[str]) -> list[str]:
    return list((Counter(waits) - Counter(others)).elements())


def save_tiny_llama(folder: Path) -> None:
    subprocess.run([sys.executable, SCRIPTS / "tiny_llama.py", folder], check=True, capture_output=True)


def write_manifest(start: Path, exit_code: int) -> None:
    manifest = new_manifest(start) | {"ending": "exited", "exit_code": exit_code, "was_loaded": True}
    (start.parent / MANIFEST).write_text(json.dumps(manifest))


def _rank(start: Path, words: list[str], rank: int, ranks: int, port: int) -> None:
    place = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": ranks,
        "LOCAL_WORLD_SIZE": ranks,
        "LOCAL_SIZE": ranks,  # Older releases would ask numactl.
        "MASTER_PORT": port,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(start), os.environ["PYTHONPATH"]])),
    }
    os.environ.update({"MASTER_ADDR": "127.0.0.1"} | {name: str(value) for name, value in place.items()})
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    import_module("dsrepro.worker.watching.arming").arm(str(start))
    # In a real command, these are imported after the recorder has tapped safetensors.
    for name in sys.modules.keys() & {
        "transformers.modeling_utils",
        "peft.peft_model",
        "accelerate.utils.other",
    }:
        vars(sys.modules[name])["safe_save_file"] = sys.modules["safetensors.torch"].save_file
    sys.argv = [str(SCRIPTS / words[0]), *words[1:]]
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(1)


def _record(folder: Path, case: str, stall: float, device: str) -> None:
    count, words = case.split(":", 1) if case[0].isdigit() else ("2", case)
    ranks = int(count)
    context = multiprocessing.get_context("fork") if device == "cpu" else multiprocessing.get_context("spawn")
    order = ORDER | {"stall": stall, "shared_gpus": devices.shared_gpus()}
    order["records"] = not folder.name.startswith(UNWATCHED)
    with start_folder(folder, order) as start, socket.socket() as reserved:
        # While it is bound, no other process is given this port. Rank 0 can still listen on it.
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        processes = [
            context.Process(target=_rank, args=(start, words.split(), rank, ranks, port))
            for rank in range(ranks)
        ]
        for process in processes:
            process.start()
        manifest = new_manifest(start)
        stall_watch = StallWatch(folder / PRIVATE, manifest, stall, on_stall=lambda: None)
        latest_start = time.monotonic() + START_SECONDS
        while not stall_watch.has_run_out and (
            alive := [each.sentinel for each in processes if each.is_alive()]
        ):
            wait(alive, POLL_SECONDS)
            # On a busy machine, starting DeepSpeed alone can outlast a short `stall`.
            has_trained = any(pulse["step"] > 1 for pulse in read_pulses(folder / PRIVATE).values())
            if has_trained or time.monotonic() > latest_start:
                stall_watch.look(was_signalled=False)
        code = max(abs(process.exitcode or 0) for process in processes)
        for process in processes:
            process.kill()
            process.join()
        manifest["ending"] = "stalled" if stall_watch.has_run_out else "exited"
        (folder / MANIFEST).write_text(json.dumps(manifest | {"exit_code": code, "was_loaded": True}))


def _serve_on_cpu(folder: Path, cases: dict[str, str], stall: float) -> None:
    patches = import_module("dsrepro.worker.patches")
    patches.apply("before", "cpu")
    for name in ("deepspeed", "torch._dynamo", "torch.distributed.fsdp"):
        import_module(name)
    if any("trainer" in case or "llama" in case for case in cases.values()):
        exec("from transformers import LlamaForCausalLM, Trainer; import peft")
    for name, case in cases.items():
        _record(folder / name, case, stall, "cpu")


def _serve_on_gpus(folder: Path, cases: dict[str, str], stall: float) -> None:
    """A case that resumes waits for the others, one of which saves what it loads."""
    record = partial(_record, stall=stall, device="cuda")
    with ThreadPoolExecutor(max(1, devices.cores() // 2)) as pool:
        for resumes in (False, True):
            own = {folder / name: case for name, case in cases.items() if ("resume" in case) == resumes}
            list(pool.map(record, own, own.values()))


if __name__ == "__main__":
    serve = _serve_on_cpu if sys.argv[4] == "cpu" else _serve_on_gpus
    serve(Path(sys.argv[1]), json.loads(sys.argv[2]), float(sys.argv[3]))
