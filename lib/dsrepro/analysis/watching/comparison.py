"""The verdict on two recordings, from where they part and from the verdict on each."""

from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from dsrepro.analysis.fairness import settings_of
from dsrepro.analysis.watching.parting import STAGES, Pair, Parting
from dsrepro.system.wording import counted
from dsrepro.values.divergence import Divergence
from dsrepro.values.finding import Finding
from dsrepro.values.record import Arms
from dsrepro.values.watched import Watched

QUESTION = "Do the two runs train alike?"
MOST_CONFIG_KEYS = 40
_CURVES = {"learning rate": ("lr", "learning rate"), "reduced gradient": ("grad_norm", "gradient norm")}


@dataclass(frozen=True, eq=False)
class Comparison(Finding):
    """Its `table` has the settings that differ."""

    each: dict[str, Finding] = field(default_factory=dict, repr=False, kw_only=True)
    """The verdict on each recording by itself."""

    def curves(self) -> tuple[str, pd.DataFrame]:
        """The quantity that shows best where they part, and its column by `arm` and `step`."""
        column, name = _CURVES.get(self.divergence.quantity if self.divergence else "", ("loss", "loss"))
        steps = Arms({label: own.records for label, own in self.each.items()}).steps
        return name, steps[["arm", "step", column]].rename(columns={column: name})

    def to_dict(self) -> dict[str, Any]:
        rows = [] if self.table is None else self.table.to_numpy().tolist()
        verdicts = {name: own.verdict for name, own in self.each.items()}
        return super().to_dict() | {
            "settings": {name: values for name, *values in rows},
            "verdicts": verdicts,
        }


def compare_findings(each: dict[str, Finding]) -> Comparison:
    labels, findings = tuple(each), list(each.values())
    records = [record for own in findings for record in own.records if isinstance(record, Watched)]
    if len(records) < 2 or any(record.beyond for record in records):
        label, own = next(
            (label, own)
            for label, own in each.items()
            if not own.records or getattr(own.records[0], "beyond", None)
        )
        return Comparison(
            QUESTION,
            "cannot_test",
            f"In {label}: {own.summary}",
            records=[*records],
            origin=own.origin,
            each=each,
        )
    pair = Pair(records[0], records[1], (labels[0], labels[1]))
    partings = [*pair.partings(), *_of_their_own(each)]
    remarks = [f"In {label}: {hint}" for label, own in each.items() for hint in own.remarks]
    lost = min(filter(None, (own.non_finite for own in findings)), key=lambda own: own.step, default=None)
    found = Comparison(
        QUESTION,
        "agrees",
        "",
        table=_settings(labels, records),
        records=[*records],
        remarks=remarks,
        non_finite=lost,
        each=each,
    )
    if partings:
        return _parted(found, min(partings, key=lambda each: each.place), partings)
    for label, own in each.items():
        if own.verdict not in ("agrees", "differs"):
            summary = f"They do not part in what could be compared. In {label}: {own.summary}"
            return replace(
                found,
                verdict="cannot_test" if own.verdict == "crashed" else own.verdict,
                summary=summary,
                origin=own.origin,
            )
    if pair.doubts:
        return replace(
            found,
            verdict="inconclusive",
            summary=" ".join(["It is not settled whether they part.", *pair.doubts]),
        )
    return replace(found, summary=_agreement(pair, findings[0]))


def _of_their_own(each: dict[str, Finding]) -> list[Parting]:
    """A fault or a NaN that only one of them has. That holds after the weights have drifted apart too."""
    found = []
    for (label, own), other in zip(each.items(), reversed(each.values()), strict=True):
        last = int(other.records[0].steps["step"].max())
        if (
            own.verdict == "differs"
            and own.divergence
            and _fault(own) != _fault(other)
            and own.divergence.step <= last
        ):
            stage = next((each for each in STAGES if own.divergence.quantity.startswith(each)), "update")
            what = f"{label} departs from what its own script asks for"
            found.append(Parting(own.divergence.step, stage, what, own.divergence.tensor))
        if (
            (lost := own.non_finite)
            and lost.step <= last
            and lost.step < (other.non_finite.step if other.non_finite else last + 1)
        ):
            stage = {"forward": "forward pass", "backward": "reduced gradient"}.get(lost.pass_name, "update")
            what = f"only in {label} the {lost.quantity} is NaN or infinite. {lost.story()}".rstrip(". ")
            found.append(Parting(lost.step, stage, what, lost.module))
    return found


def _fault(finding: Finding) -> object:
    return finding.verdict == "differs" and (finding.first_step, [cause.what for cause in finding.causes])


def _parted(found: Comparison, first: Parting, partings: list[Parting]) -> Comparison:
    summary = f"They part at step {first.step}, in the {first.stage}: {first.what}."
    tensor = next((each.tensor for each in partings if each.place == first.place and each.tensor), None)
    found = replace(
        found,
        verdict="differs",
        summary=summary,
        first_step=first.step,
        divergence=Divergence(first.step, first.stage, tensor, None, "", pd.DataFrame()),
    )
    faults = {_fault(own).__repr__() for own in found.each.values()}
    for label, own in found.each.items() if len(faults) > 1 else ():
        if own.verdict == "differs" and (own.first_step or 0) <= first.step and own.divergence:
            is_it = own.divergence.quantity.startswith(first.stage) or own.first_step != first.step
            if is_it:
                return replace(
                    found,
                    cause=f"In {label}: {own.cause or own.summary}",
                    causes=own.causes,
                    origin=own.origin,
                )
    schedulers = [record.settings["scheduler"] for record in found.records]
    if first.stage == "learning rate" and len(set(schedulers)) > 1:
        label, name = next(
            (label, name)
            for label, name, record in zip(found.each, schedulers, found.records, strict=True)
            if record.job and record.job.recipe.scheduler
        )
        return replace(
            found,
            cause=(
                f"Consistent with this: in {label}, the config's {name} takes the place of the other run's "
                "schedule."
            ),
        )
    return found


def _agreement(pair: Pair, first: Finding) -> str:
    judged = min(len(first.records[0].raw[0]["recording"]["steps"]), len(pair.steps))
    limits = pair.limits[0]
    assert pair.widest
    shared = f" Both depart alike from what they ask for: {first.why}." if first.verdict == "differs" else ""
    return (
        f"They do not part: samples and settings are the same in {counted(judged, 'step')}, and the "
        f"learning rate in {len(pair.steps)}. While the weights are the same "
        f"({counted(len(pair.limits), 'step')}), loss and gradient match to within {limits.loss:.1%} of the "
        f"loss and {limits.norm:.0%} of the norm. In all steps, their mean losses stay within "
        f"{pair.widest.share:.1%} of each other. Each run was also judged by itself.{shared}"
    )


def _settings(labels: tuple[str, ...], records: list[Watched]) -> pd.DataFrame:
    ours, theirs = (settings_of(record) | record.provenance for record in records)
    if all(record.run.abilities.deepspeed for record in records):
        configs = [
            pd.json_normalize(record.recording.headers[0]["config"]).iloc[0].map(str).to_dict()
            for record in records
        ]
        keys = [key for key in configs[0] | configs[1] if configs[0].get(key) != configs[1].get(key)][
            :MOST_CONFIG_KEYS
        ]
        ours, theirs = (
            own | {key: config.get(key, "") for key in keys}
            for own, config in zip((ours, theirs), configs, strict=True)
        )
    rows = [[name, ours.get(name, ""), theirs.get(name, "")] for name in ours | theirs if name != "deepspeed"]
    return pd.DataFrame([row for row in rows if row[1] != row[2]], columns=["setting", *labels])
