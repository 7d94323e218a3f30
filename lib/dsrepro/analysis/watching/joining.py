"""Puts a recording into the form that the judge takes, with what was asked for as testimony."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from dsrepro.analysis.watching.asked import Asked, asked_in, expected_group, precision_of
from dsrepro.contract import recording as joined
from dsrepro.contract import watched
from dsrepro.contract.grid import Grid
from dsrepro.contract.job import Code, Job
from dsrepro.contract.recording import NO_GRADIENT, pack, unpack
from dsrepro.system.errors import BadInput
from dsrepro.values.notes import CpuNote
from dsrepro.values.run import Run
from dsrepro.values.watched import Recording, Watched

# Terms times the blocks of the whole model, which is what a pipeline's stages are widened to.
MOST_JOINED = 50_000_000
_SHOWN = {
    "betas": "Adam's betas",
    "eps": "Adam's eps",
    "momentum": "SGD's momentum",
    "weight_decay": "weight decay",
}
WORKLOAD = "a watched command"


def as_record(recording: Recording) -> Watched:
    """For a recording with at least one step. It is `finished` if those steps can be judged."""
    header, asked = recording.headers[0], asked_in(recording)
    joiner = _Joiner(recording, asked)
    settings = _settings(recording, asked)
    raw: list[dict[str, Any]] = [{"settings": settings, "provenance": header["provenance"]}]
    if not joiner.is_whole:
        asked.beyond.append("ranks that do not hold one model between them")
    if not asked.beyond:
        raw = [raw[0] | {"recording": each} for each in joiner.recordings()]
        raw[0] |= {"testimony": joiner.testimony(), "known_keys": header["known_keys"]}
    device = "cpu" if header["device"] == "cpu" else "cuda"
    steps, stages = max(recording.steps), 1 + max(each["stage"] for each in recording.headers)
    run = Run(
        config={"train_micro_batch_size_per_gpu": 1},
        workload=WORKLOAD,
        engine=header["engine"],
        ranks=header["ranks"],
        device=device,
        steps=steps,
    )
    job = Job(
        engine=run.engine,
        ranks=settings["ranks"],
        pipeline_stages=stages,
        device=device,
        config=asked.config,
        recipe=asked.recipe,
        workload=Code(WORKLOAD, ""),
        options={},
        files={},
        hooks=[],
        reference_hooks=[],
        steps=steps,
        epochs=None,
        eval_every=None,
        seed=0,
        replay=len(joiner.steps),
        noise=0,
        count=False,
    )
    notes = [CpuNote("The command ran on the CPU.")] if device == "cpu" else []
    return Watched(
        run,
        "finished",
        notes=[
            *notes,
            *asked.remarks.notes,
            *(f"Patch {name}: {what}" for name, what in header["patches"].items()),
        ],
        job=job,
        raw=raw,
        patches=header["patches"],
        caveats=asked.remarks.caveats,
        recording=recording,
        beyond=asked.beyond,
        unfollowed=asked.unfollowed,
    )


def _settings(recording: Recording, asked: Asked) -> dict[str, Any]:
    header, first = recording.headers[0], recording.judged[0]
    stages, micro_batches = (
        1 + max(each["stage"] for each in recording.headers),
        recording.steps[1][0]["micro_batches"],
    )
    outputs = [each["dtype"] for own in first for each in own["outputs"].values()]
    buffers = sorted({each["dtype"] for each in header["buffers"].values()})
    groups = first[0]["groups"]
    shown = {name: {str(own[key]) for own in groups if key in own} for key, name in _SHOWN.items()}
    return {
        "ranks": len({each["data_rank"] for each in recording.headers}),
        **({"pipeline stages": stages} if stages > 1 else {}),
        **header["settings"],
        "micro-batch": first[0]["batch"] // max(1, micro_batches),
        "accumulation": micro_batches,
        "clipping": first[0]["clipping"],
        "precision": precision_of(*outputs, *header["types"].values()),
        "weights": precision_of(*header["types"].values()),
        "master weights": precision_of(header["master_type"]),
        **({"buffers": ", ".join(buffers)} if buffers else {}),
        **({"zero.Init": "on"} if header["born_partitioned"] else {}),
        **{key: ", ".join(sorted(values)) for key, values in shown.items() if values},
        "scheduler": asked.recipe.scheduler or "the script's, if any",
        "optimizer steps before training": header["early_steps"],
    }


class _Joiner:
    def __init__(self, recording: Recording, asked: Asked) -> None:
        self._headers, self._asked, self._rows = recording.headers, asked, recording.steps
        lost = recording.non_finite
        self.steps = recording.judged[: lost.step - 1] if lost else recording.judged
        sizes = {name: size for own in self._headers for name, size in own["sizes"].items()}
        detail = self._headers[0]["detail"]
        self._grid, self._grids = Grid(sizes, detail), [Grid(own["sizes"], detail) for own in self._headers]
        if sum(len(own["terms"]) for step in self.steps for own in step) * self._grid.length > MOST_JOINED:
            raise BadInput(
                f"The recording {recording.name} is too large to judge: its ranks hold too many tensors."
            )
        # For each tensor, the first rank that holds some of it, and that stretch's place there.
        self._holders: dict[str, tuple[int, int]] = {}
        distinct = set()
        for rank, own in enumerate(self._headers):
            for index, each in enumerate(own["stretches"]):
                self._holders.setdefault(each["name"], (rank, index))
                distinct.add((each["name"], each["start"], each["length"]))
        data_ranks = {own["data_rank"] for own in self._headers}
        self.is_whole = (
            all(own["detail"] == detail and own["sizes"].items() <= sizes.items() for own in self._headers)
            and sum(length for _, _, length in distinct) == sum(sizes.values())
            and all(own["opening"] for own in recording.judged[0])
            and data_ranks == set(range(len(data_ranks)))
        )

    def recordings(self) -> Iterator[joined.Recording]:
        for rank, header in enumerate(self._headers):
            steps: list[joined.Step] = []
            for index in range(len(self.steps)):
                steps.append(self._step(rank, index, steps[-1] if steps else None))
            yield {"header": self._header(header), "steps": steps}

    def testimony(self) -> joined.Testimony:
        places = {name: self._place_of(name) for name in self._grid.sizes}
        groups = list(dict.fromkeys(places.values()))
        expected: list[joined.Expected] = []
        updates, was_loaded = 0, False
        resumed_from = self._asked.recipe.scheduler_settings.get("last_batch_iteration", -1)
        for number, ranks in enumerate(self.steps, 1):
            opening = ranks[0]["opening"]
            is_loaded = bool(opening and opening["was_loaded"])
            if opening and is_loaded and opening["schedule_position"] is not None:
                updates = opening["schedule_position"] - resumed_from
            was_loaded |= is_loaded
            # What a checkpoint held is not known, so the first rate after it is taken as it is.
            own = [
                expected_group(
                    self._asked, self._headers[rank], ranks[rank], live, given, None if is_loaded else updates
                )
                for rank, live, given in groups
            ]
            expected.append(
                {"samples": None, "groups": own, "backward": None, "after": None, "orthogonalized": None}
            )
            if any(each["opening"] for each in ranks):
                expected[-1]["counts"] = self._counts(
                    number, 0 if was_loaded else self._headers[0]["early_steps"]
                )
            updates += not self._rows[number][0]["skipped"]
        return {
            "absence": "It was watched",
            "steps": expected,
            "clipping": self._asked.recipe.clipping,
            "group_of": {name: groups.index(place) for name, place in places.items()},
            "counts": {},
            "initial": {},
            "split": None,
            "trainers_factor": None,
        }

    def _place_of(self, name: str) -> tuple[int, int, int]:
        """A rank that stands for the tensor's stage, and its groups in the optimizer and in the script."""
        rank, index = self._holders[name]
        header = self._headers[rank]
        givens = (ranks[rank]["given"] for ranks in self.steps)
        live = next((given["groups"][index] for given in givens if given and given["groups"][index] >= 0), 0)
        first = next(number for number, own in enumerate(self._headers) if own["stage"] == header["stage"])
        return first, live, header["asked_of"][self._grids[rank].numbers[name]]

    def _counts(self, number: int, early_steps: int) -> list[int]:
        counts = []
        for name in self._grid.sizes:
            rank, index = self._holders[name]
            opened, opening = next(
                (n, own) for n in range(number, 0, -1) if (own := self.steps[n - 1][rank]["opening"])
            )
            since = sum(not self._rows[n][0]["skipped"] for n in range(opened, number))
            counts.append(max(0, opening["counts"][index] + since - early_steps))
        return counts

    def _header(self, header: watched.Header) -> joined.Header:
        place = {"rank": header["data_rank"], "stage": header["stage"], "holder": 0}
        return {
            "format": joined.FORMAT,
            "sizes": self._grid.sizes,
            "segments": [{**each, **place} for each in header["stretches"]],  # type: ignore[typeddict-item]
            "partitioned": header["partitioned"],
            "born_partitioned": header["born_partitioned"],
            "types": header["types"],
            "saved_buffers": [],
            "asked_groups": None,
            "follows_recipe": self._asked.knows_optimizer and not header["asked"],
            "has_formula": header["has_formula"] and header["master_type"] != "float16",
            "muon_matrices": [],
            "is_given_updates": False,
            "settings": {},
            "detail": header["detail"],
            "master_type": header["master_type"],
        }

    def _step(self, rank: int, index: int, last: joined.Step | None) -> joined.Step:
        judged, row = self.steps[index][rank], self._rows[index + 1][rank]
        if opening := judged["opening"]:
            before, model = opening["state"], self._model(rank, opening["model"])
        else:
            assert last
            before, model = last["after"], last["model"]
        return {
            "step": row["step"],
            "loss_scale": row["loss_scale"],
            "opening": model if any(each["opening"] for each in self.steps[index]) else None,
            "before": before,
            "forwards": [],
            "passes": 0,
            "in_training_mode": True,
            "terms": [self._term(rank, index, term) for term in judged["terms"]],
            "given": judged["given"] and self._given(rank, judged, judged["given"]),
            "skipped": row["skipped"],
            "grad_norm": row["grad_norm"],
            "lr": row["lr"],
            "next_loss_scale": row["loss_scale"],
            "has_finite_weights": True,
            "after": judged["after"],
            "model": self._model(rank, judged["model"]),
            "moved_frozen": [],
            "non_finite": None,
            "birth": None,
        }

    def _term(self, rank: int, index: int, term: watched.Term) -> joined.Term:
        """As if the engine had scaled it as promised. A later stage's error is in an earlier one's."""
        header, ranks = self._headers[rank], self.steps[index]
        excess = math.prod(
            each["excess"]
            for other, own in zip(self._headers, ranks, strict=True)
            if other["data_rank"] == header["data_rank"] and other["stage"] >= header["stage"]
            for each in own["terms"]
            if term["micros"][0] in each["micros"]
        )
        norms = np.full(len(self._grid.sizes), NO_GRADIENT)
        own = unpack(term["norms"])
        norms[[self._grid.numbers[name] for name in header["sizes"]]] = np.where(
            own == NO_GRADIENT, own, own / excess
        )
        if header["engine"] != "deepspeed" and (given := ranks[rank]["given"]):
            # In plain PyTorch, a script decides whether an unused weight has a gradient of zero or none.
            updated = [
                self._grid.numbers[each["name"]]
                for each, group in zip(header["stretches"], given["groups"], strict=True)
                if group >= 0
            ]
            norms[updated] = np.maximum(norms[updated], 0)
        # Only in fp16 is every element looked at.
        is_unknown = self._rows[index + 1][rank]["skipped"] and ranks[rank]["gradient_type"] != "float16"
        return {
            "rank": header["data_rank"],
            "micros": term["micros"],
            "sketch": pack(self._widened(rank, term["sketch"]) / excess),
            "norms": pack(norms),
            "largest": math.inf if is_unknown else term["largest"],
        }

    def _given(self, rank: int, judged: watched.Judged, given: watched.Given) -> joined.Given:
        rates: list[Any] = [*(group.get("lr", 0.0) for group in judged["groups"]), math.nan]
        return {
            "sketch": pack(self._widened(rank, given["sketch"])),
            "picks": given["picks"],
            "norms": unpack(given["norms"]).tolist(),
            "learning_rates": [rates[group] for group in given["groups"]],
        }

    def _widened(self, rank: int, sketch: str) -> np.ndarray:
        whole, own = np.zeros(self._grid.length), unpack(sketch)
        for name, place in self._grids[rank].places.items():
            whole[self._grid.places[name]] = own[place]
        return whole

    def _model(self, rank: int, picks: str) -> joined.Model:
        places = self._grids[rank].picks if picks else {}
        parts = np.split(unpack(picks), np.cumsum([len(each) for each in places.values()], dtype=int))
        fingerprints = {name: own.tobytes().hex() for name, own in zip(places, parts, strict=False)}
        return {"picks": picks, "fingerprints": fingerprints, "buffers": {}}
