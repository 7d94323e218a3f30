"""Migrates the lines of format 1 to those of `contract/recording.py`. Nothing else knows the old layout.

Format 1 had two layouts. `of_stored_run` migrates that of our own loop, as the store opens a run.
`WatchedLines` migrates that of watched commands, as a folder is read.

Its keys that have other names in format 2 are:

    birth      trace
    judged     detail, and the script's passes
    opening    what a rank held before the step, which was only written where that was not already known
    deeds      actions
    stretches  segments

What format 1 did not read, such as the totals of the master weights, is left empty.
"""

import math
from dataclasses import asdict
from typing import Any

from dsrepro.contract.grid import FIRST_STEPS, MOST_TERMS, WIDEST_ROW, fine_resolution
from dsrepro.contract.job import Job
from dsrepro.contract.recording import NO_GROUP, pack, unpack

Json = dict[str, Any]
"""A line of either format, or a part of one."""


def of_stored_run(job: Job, rank: int, recording: Json) -> Json:
    """Migrates one rank's recording in a stored run."""
    header = _stored_header(job, rank, recording["header"])
    steps = []
    updates = 0
    model_after_last_step: Json = {}
    for row in recording["steps"]:
        model_before = row["opening"] or model_after_last_step
        steps.append(_stored_step(row, model_before) | {"updates": updates})
        model_after_last_step = row["model"]
        if not row["skipped"]:
            updates += 1
    return {"header": header, "steps": steps}


def _stored_header(job: Job, rank: int, old: Json) -> Json:
    # A rank's place was written on each of its segments, and a rank may have none.
    if old["segments"]:
        data_rank = old["segments"][0]["rank"]
        stage = old["segments"][0]["stage"]
    else:
        stage, data_rank = divmod(rank, job.ranks)
    loop = _copy_keys(
        old, "follows_recipe", "asked_groups", "saved_buffers", "muon_matrices", "is_given_updates"
    )
    return {
        **_copy_keys(old, "sizes", "types", "partitioned", "born_partitioned", "has_formula", "settings"),
        "row": "header",
        "rank": rank,
        "ranks": job.processes,
        "data_rank": data_rank,
        "stage": stage,
        "engine": job.engine,
        "device": job.device,
        "resolution": fine_resolution(len(old["sizes"]), job.ranks),
        "master_type": "float32",
        "segments": [_copy_keys(segment, "name", "start", "length", "holder") for segment in old["segments"]],
        "loop": loop | {"recipe": asdict(job.recipe)},
        "script": None,
    }


def _stored_step(row: Json, model_before: Json) -> Json:
    # Format 1 kept no groups, but a learning rate for each segment, which was NaN if that got no gradient.
    # Each distinct rate becomes a group.
    segment_rates = row["given"]["learning_rates"] if row["given"] else []
    group_rates = list(dict.fromkeys(rate for rate in segment_rates if not math.isnan(rate)))
    given = row["given"]
    if given:
        given = {
            **_copy_keys(given, "sketch", "picks"),
            "norms": pack(given["norms"]),
            "groups": [NO_GROUP if math.isnan(rate) else group_rates.index(rate) for rate in segment_rates],
            "change": "",
        }
    detail = {
        **_copy_keys(row, "terms", "next_loss_scale", "moved_frozen"),
        "before": _stored_state(row["before"], model_before),
        "after": _stored_state(row["after"], row["model"]),
        # After step 1, only a resumed process wrote an opening.
        "was_loaded": bool(row["opening"]) and row["step"] > 1,
        "counts": None,
        "gradient_type": "float32",
        "given": given,
        "groups": [{"lr": rate} for rate in group_rates],
        "paused": [],
    }
    return {
        **_copy_keys(row, "step", "grad_norm", "lr", "loss_scale", "skipped"),
        **_copy_keys(row, "has_finite_weights", "non_finite"),
        "row": "step",
        "loss": None,
        "sample": None,
        "trace": row.get("birth"),
        "detail": detail,
        "loop": _copy_keys(row, "forwards", "passes", "in_training_mode"),
        "script": None,
    }


def _stored_state(picks: Json, model: Json) -> Json:
    # A fingerprint is a tensor's plain sum. Ranks that hold the same weights have the same one, so it can
    # stand in for a total.
    sums = [float(fingerprint) for fingerprint in model["fingerprints"].values()]
    totals = pack([[value, abs(value)] for value in sums])
    return _state(picks, model["picks"], model_totals=totals, buffers=model["buffers"])


class WatchedLines:
    """Migrates one watched rank's lines, in their order. A line that is not of format 1 raises an error."""

    def __init__(self) -> None:
        self.has_lost_groups = False
        """Whether some step's parameter groups could not be recovered. See `_group_numbers`."""
        self._old_header: Json = {}
        self._updates: int | None = 0

    def migrated(self, row: Json) -> Json:
        if row["row"] == "header":
            self._old_header = row
            return _watched_header(row)
        if row["row"] == "step":
            return self._step(row)
        return row

    def _step(self, row: Json) -> Json:
        judged = row["judged"]  # It is None in a cheap step, and so is all that is made from it.
        # After the detailed steps nothing says whether the script set a rate. Without a count of updates,
        # the schedule is not judged from there on.
        if not judged:
            self._updates = None
        updates = self._updates
        if updates is not None and not row["skipped"]:
            self._updates = updates + 1

        script = {
            **_copy_keys(row, "micro_batches", "hits", "scored", "ms"),
            "actions": judged["deeds"] if judged else [],
            "untrained": None,
            "passes": judged and _watched_passes(judged),
        }
        weights = unpack(judged["after"].get("weight", "") if judged else "")
        return {
            **_copy_keys(row, "row", "step", "loss", "grad_norm", "lr", "loss_scale", "skipped"),
            "updates": updates,
            "has_finite_weights": all(map(math.isfinite, weights)),
            "sample": None,
            "non_finite": _non_finite_quantity(row),
            "trace": row["birth"],
            "detail": judged and self._detail(row, judged),
            "loop": None,
            "script": script,
        }

    def _detail(self, row: Json, judged: Json) -> Json:
        opening = judged["opening"]
        # The buffers were read only once, for the header.
        buffers = {
            name: {"dtype": buffer["dtype"], "sketch": buffer["picks"]}
            for name, buffer in self._old_header["buffers"].items()
        }
        before = opening and _state(opening["state"], opening["model"], model_totals="", buffers=buffers)
        given = judged["given"]
        if given:
            given = given | {"groups": self._group_numbers(judged), "change": ""}
        return {
            **_copy_keys(judged, "gradient_type", "groups"),
            "before": before,
            "after": _state(judged["after"], judged["model"], model_totals="", buffers={}),
            "was_loaded": bool(opening and opening["was_loaded"]),
            "counts": opening["counts"] if opening else None,
            "terms": [term | {"rank": self._old_header["data_rank"]} for term in judged["terms"]],
            "given": given,
            "next_loss_scale": row["loss_scale"],
            "paused": [],
            "moved_frozen": [],
        }

    def _group_numbers(self, judged: Json) -> list[int]:
        """Returns the number of each segment's parameter group, recovering it where it is wrong.

        ZeRO-1 and 2 show the optimizer one group at a time. A recording whose header has no `watches` gives
        every such group the number 0, so a second group would be judged at the first one's learning rate.
        """
        header = self._old_header
        numbers = judged["given"]["groups"]
        is_zero_1_or_2 = header["settings"].get("ZeRO stage") in (1, 2)
        if "watches" in header or not is_zero_1_or_2 or len(judged["groups"]) == 1:
            return numbers

        # The optimizer's groups are those that the script gave, less the empty ones.
        used_groups = sorted(set(header["asked_of"]))
        if len(used_groups) != len(judged["groups"]) or NO_GROUP in used_groups:
            # They cannot be told apart, so neither the update nor its rate is judged.
            self.has_lost_groups = True
            return [NO_GROUP] * len(numbers)

        asked_group = dict(zip(header["sizes"], header["asked_of"], strict=True))
        return [
            used_groups.index(asked_group[segment["name"]]) if number == 0 else number
            for number, segment in zip(numbers, header["stretches"], strict=True)
        ]


def _non_finite_quantity(row: Json) -> str | None:
    """Format 1 did not say which quantity of a watched step was not finite, but its loss and trace do."""
    if not math.isfinite(row["loss"] or 0):
        return "loss"
    if row["birth"] and not row["skipped"]:
        return "update" if row["birth"]["quantity"] == "update" else "gradient"
    return None


def _watched_header(old: Json) -> Json:
    script = {
        **_copy_keys(old, "config", "known_keys", "optimizer_of_config", "scheduler_of_config"),
        **_copy_keys(old, "has_scheduler", "asked", "asked_of", "started", "early_steps"),
        **_copy_keys(old, "provenance", "patches"),
    }
    if "watches" in old:
        script["watches"] = old["watches"]
    # These were fixed in format 1, and so were not written down.
    fixed_resolution = {
        "widest_row": WIDEST_ROW,
        "picks_by_name": False,
        "terms": MOST_TERMS,
        "first_steps": FIRST_STEPS,
    }
    return {
        **_copy_keys(old, "row", "rank", "ranks", "data_rank", "stage", "engine", "device"),
        **_copy_keys(old, "sizes", "types", "master_type", "partitioned", "born_partitioned"),
        **_copy_keys(old, "has_formula", "settings"),
        "resolution": old["detail"] | fixed_resolution,
        "segments": [segment | {"holder": 0} for segment in old["stretches"]],
        "loop": None,
        "script": script,
    }


def _watched_passes(judged: Json) -> Json:
    # Format 1 did not count an output's elements. A small count would have its sums left out of the results
    # for privacy, but they are in the folder already.
    outputs = {
        name: output | {"sums": pack([*unpack(output["sums"]), math.inf])}
        for name, output in judged["outputs"].items()
    }
    opening = judged["opening"]
    first_position = opening["schedule_position"] if opening else None
    return {
        **_copy_keys(judged, "losses", "inputs", "samples", "batch", "input_type", "random_state"),
        **_copy_keys(judged, "divisors", "scaling", "clipping"),
        "outputs": outputs,
        "routing": {},
        "cross_entropy": None,
        "schedule_positions": (first_position, judged["schedule_position"]),
    }


def _state(picks: Json, model_picks: str, model_totals: str, buffers: Json) -> Json:
    return {
        "picks": picks,
        "totals": "",
        "model_picks": model_picks,
        "model_totals": model_totals,
        "buffers": buffers,
    }


def _copy_keys(old: Json, *keys: str) -> Json:
    return {key: old[key] for key in keys}
