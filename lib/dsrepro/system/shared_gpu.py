"""Lets several ranks use one GPU. NCCL refuses that, unless it takes them for separate hosts."""

import os

_HOST = "dsrepro-rank-"


def variables(gpu: str, rank: int) -> dict[str, str]:
    return {
        "CUDA_VISIBLE_DEVICES": gpu,
        "LOCAL_RANK": "0",
        "NCCL_HOSTID": f"{_HOST}{rank}",
        "NCCL_SOCKET_IFNAME": "lo",
    }


def is_shared() -> bool:
    return os.environ.get("NCCL_HOSTID", "").startswith(_HOST)


def take_a_place(places: list[str]) -> None:
    """A rank that a launcher has just started takes its GPU from `places`, if there are too few GPUs."""
    ranks = int(os.environ.get("WORLD_SIZE", 0)) if places and "RANK" in os.environ else 0
    is_meant_for_the_cpu = os.environ.get("CUDA_VISIBLE_DEVICES") == ""
    # A rank's own child processes have its place already.
    if len(set(places)) < ranks <= len(places) and not is_meant_for_the_cpu and not is_shared():
        rank = int(os.environ["RANK"])
        os.environ.update(variables(places[rank], rank))
