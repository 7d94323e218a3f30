"""How can several ranks use one GPU?

NCCL refuses two ranks on one GPU of one host. So each rank gets a host id of its own, sees only its GPU, and
reaches the others through sockets on the loopback interface. Our agent starts its ranks with
`environment_for_rank`. The ranks of a watched command are started by the user's launcher, so each calls
`move_to_shared_gpu` itself.
"""

import os

_HOST_ID_PREFIX = "dsrepro-rank-"


def environment_for_rank(gpu: str, rank: int) -> dict[str, str]:
    """The environment in which NCCL takes this rank for the only one on its host."""
    return {
        "CUDA_VISIBLE_DEVICES": gpu,
        "LOCAL_RANK": "0",
        "NCCL_HOSTID": f"{_HOST_ID_PREFIX}{rank}",
        "NCCL_SOCKET_IFNAME": "lo",
    }


def is_shared() -> bool:
    """Whether this process has the environment that `environment_for_rank` gives."""
    return os.environ.get("NCCL_HOSTID", "").startswith(_HOST_ID_PREFIX)


def move_to_shared_gpu(places: list[str]) -> None:
    """Moves a rank that has just started to its shared GPU, if there are fewer GPUs than ranks.

    `places` has the GPU of each rank, as in `["0", "1", "0", "1"]` for two ranks on each of two GPUs.
    """
    if not places or "RANK" not in os.environ:
        return
    ranks = int(os.environ.get("WORLD_SIZE", 0))
    gpu_count = len(set(places))
    is_meant_for_the_cpu = os.environ.get("CUDA_VISIBLE_DEVICES") == ""
    # A rank's own child processes have inherited its GPU already.
    if gpu_count < ranks <= len(places) and not is_meant_for_the_cpu and not is_shared():
        rank = int(os.environ["RANK"])
        os.environ.update(environment_for_rank(places[rank], rank))
