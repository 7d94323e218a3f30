"""Notes that are shown in a place of their own. To a reader, and in JSON, they are plain text."""

FROM_STORE = "From the store:"
"""A note on reused runs starts with this, by which it is also found in a report's JSON."""
HOW_TO_RUN_AGAIN = "--fresh, or DSREPRO_FRESH=1, runs everything again."
PARTLY_FROM_STORE = f"{FROM_STORE} some of the runs behind this answer. {HOW_TO_RUN_AGAIN}"
SHARED_GPUS = (
    "Where ranks outnumbered the GPUs they shared one, and NCCL took each for a separate host. That cannot "
    "speak for NVLink or peer-to-peer copies."
)


class CpuNote(str):
    """Says why a run was on the CPU."""


class CpuFallbackNote(CpuNote):
    """The reason is that it could not have the GPUs."""


class PatchNote(str):
    """Says what one compatibility patch does."""
