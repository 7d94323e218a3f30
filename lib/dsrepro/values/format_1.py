"""Turns the lines that format 1 stored into today's. Nothing else knows what they looked like.

Format 1 had two layouts: one in stored runs of our own loop, and one in the folders of watched commands.
"""

import math
from dataclasses import asdict
from typing import Any

from dsrepro.contract.grid import FIRST_STEPS, MOST_TERMS, WIDEST_ROW, fine_resolution
from dsrepro.contract.job import Job
from dsrepro.contract.recording import NO_GROUP, pack, unpack

Json = dict[str, Any]


def of_stored_run(job: Job, rank: int, recording: Json) -> Json:
    old = recording["header"]
    place = old["segments"][0] if old["segments"] else {"rank": rank % job.ranks, "stage": rank // job.ranks}
    header = _taken(old, "sizes", "types", "partitioned", "born_partitioned", "has_formula", "settings") | {
        "row": "header",
        "rank": rank,
        "ranks": job.processes,
        "data_rank": place["rank"],
        "stage": place["stage"],
        "engine": job.engine,
        "device": job.device,
        "resolution": fine_resolution(len(old["sizes"]), job.ranks),
        "master_type": "float32",
        "segments": [_taken(each, "name", "start", "length", "holder") for each in old["segments"]],
        "loop": _taken(
            old, "follows_recipe", "asked_groups", "saved_buffers", "muon_matrices", "is_given_updates"
        )
        | {"recipe": asdict(job.recipe)},
        "script": None,
    }
    steps: list[Json] = []
    model: Json = {}
    for row in recording["steps"]:
        updates = sum(not each["skipped"] for each in steps)
        steps.append(_stored_step(row, row["opening"] or model) | {"updates": updates})
        model = row["model"]
    return {"header": header, "steps": steps}


class WatchedLines:
    """Takes one rank's lines in their order. A line that is not as format 1 wrote it raises an error."""

    def __init__(self) -> None:
        self._old: Json = {}
        self.has_lost_groups = False
        self._updates: int | None = 0

    def migrated(self, row: Json) -> Json:
        if row["row"] == "header":
            self._old = row
            return _watched_header(row)
        return self._step(row) if row["row"] == "step" else row

    def _step(self, row: Json) -> Json:
        judged = row["judged"]
        # After the detailed steps nothing says whether the script set a rate, so the schedule is not judged.
        updates = self._updates if judged else None
        self._updates = None if updates is None else updates + (not row["skipped"])
        non_finite = None
        if not math.isfinite(row["loss"] or 0):
            non_finite = "loss"
        elif row["birth"] and not row["skipped"]:
            non_finite = "update" if row["birth"]["quantity"] == "update" else "gradient"
        script: Json = _taken(row, "micro_batches", "hits", "scored", "ms") | {
            "actions": judged["deeds"] if judged else [],
            "untrained": None,
            "passes": judged and _watched_passes(judged),
        }
        weights = unpack(judged["after"].get("weight", "") if judged else "")
        return _taken(row, "row", "step", "loss", "grad_norm", "lr", "loss_scale", "skipped") | {
            "updates": updates,
            "has_finite_weights": all(map(math.isfinite, weights)),
            "sample": None,
            "non_finite": non_finite,
            "trace": row["birth"],
            "detail": judged and self._detail(row, judged),
            "loop": None,
            "script": script,
        }

    def _detail(self, row: Json, judged: Json) -> Json:
        opening = judged["opening"]
        buffers = {
            name: {"dtype": each["dtype"], "sketch": each["picks"]}
            for name, each in self._old["buffers"].items()
        }
        return _taken(judged, "gradient_type", "groups") | {
            "before": opening and _state(opening["state"], opening["model"], "", buffers),
            "after": _state(judged["after"], judged["model"], "", {}),
            "was_loaded": bool(opening and opening["was_loaded"]),
            "counts": opening and opening["counts"],
            "terms": [term | {"rank": self._old["data_rank"]} for term in judged["terms"]],
            "given": judged["given"] and judged["given"] | {"groups": self._groups(judged), "change": ""},
            "next_loss_scale": row["loss_scale"],
            "paused": [],
            "moved_frozen": [],
        }

    def _groups(self, judged: Json) -> list[int]:
        """A header without `watches` goes with 0 for every parameter group that ZeRO-1 or ZeRO-2 stepped.

        The groups that the script gave are the optimizer's, less those that were empty.
        """
        old = self._old
        numbers = judged["given"]["groups"]
        if "watches" in old or old["settings"].get("ZeRO stage") not in (1, 2) or len(judged["groups"]) == 1:
            return numbers
        used = sorted(set(old["asked_of"]))
        if len(used) != len(judged["groups"]) or NO_GROUP in used:
            # They cannot be told apart, so neither the update nor its rate is judged.
            self.has_lost_groups = True
            return [NO_GROUP] * len(numbers)
        asked_of = dict(zip(old["sizes"], old["asked_of"], strict=True))
        pairs = zip(numbers, old["stretches"], strict=True)
        return [used.index(asked_of[each["name"]]) if number == 0 else number for number, each in pairs]


def _stored_step(row: Json, model_before: Json) -> Json:
    given = row["given"]
    rates = (
        list(dict.fromkeys(each for each in given["learning_rates"] if not math.isnan(each))) if given else []
    )
    if given:
        groups = [NO_GROUP if math.isnan(each) else rates.index(each) for each in given["learning_rates"]]
        given = _taken(given, "sketch", "picks") | {
            "norms": pack(given["norms"]),
            "groups": groups,
            "change": "",
        }
    detail = _taken(row, "terms", "next_loss_scale", "moved_frozen") | {
        "before": _stored_state(row["before"], model_before),
        "after": _stored_state(row["after"], row["model"]),
        "was_loaded": bool(row["opening"]) and row["step"] > 1,
        "counts": None,
        "gradient_type": "float32",
        "given": given,
        "groups": [{"lr": rate} for rate in rates],
        "paused": [],
    }
    return _taken(
        row, "step", "grad_norm", "lr", "loss_scale", "skipped", "has_finite_weights", "non_finite"
    ) | {
        "row": "step",
        "loss": None,
        "sample": None,
        "trace": row.get("birth"),
        "detail": detail,
        "loop": _taken(row, "forwards", "passes", "in_training_mode"),
        "script": None,
    }


def _stored_state(picks: Json, model: Json) -> Json:
    """A fingerprint was a tensor's plain sum, which ranks that hold the same weights have alike."""
    sums = [float(each) for each in model["fingerprints"].values()]
    totals = pack([[each, abs(each)] for each in sums])
    return _state(picks, model["picks"], totals, model["buffers"])


def _state(picks: Json, model_picks: str, model_totals: str, buffers: Json) -> Json:
    return {
        "picks": picks,
        "totals": "",
        "model_picks": model_picks,
        "model_totals": model_totals,
        "buffers": buffers,
    }


def _watched_header(old: Json) -> Json:
    same = ("row", "rank", "ranks", "data_rank", "stage", "engine", "device", "sizes", "types", "master_type")
    script = _taken(
        old, "config", "known_keys", "optimizer_of_config", "scheduler_of_config", "has_scheduler"
    )
    script |= _taken(old, "asked", "asked_of", "started", "early_steps", "provenance", "patches")
    script |= {"watches": old["watches"]} if "watches" in old else {}
    resolution = {
        "widest_row": WIDEST_ROW,
        "picks_by_name": False,
        "terms": MOST_TERMS,
        "first_steps": FIRST_STEPS,
    }
    return _taken(old, *same, "partitioned", "born_partitioned", "has_formula", "settings") | {
        "resolution": old["detail"] | resolution,
        "segments": [each | {"holder": 0} for each in old["stretches"]],
        "loop": None,
        "script": script,
    }


def _watched_passes(judged: Json) -> Json:
    opening = judged["opening"]
    # The elements of an output were not counted, and its sums are in the folder already.
    outputs = {
        name: each | {"sums": pack([*unpack(each["sums"]), math.inf])}
        for name, each in judged["outputs"].items()
    }
    same = (
        "losses",
        "inputs",
        "samples",
        "batch",
        "input_type",
        "random_state",
        "divisors",
        "scaling",
        "clipping",
    )
    return _taken(judged, *same) | {
        "outputs": outputs,
        "routing": {},
        "cross_entropy": None,
        "schedule_positions": (opening and opening["schedule_position"], judged["schedule_position"]),
    }


def _taken(old: Json, *keys: str) -> Json:
    return {key: old[key] for key in keys}
