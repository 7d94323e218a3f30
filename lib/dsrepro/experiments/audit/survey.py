"""Checks set-ups until each pair of levels has been tried, and keeps what each one showed."""

from collections.abc import Sequence
from functools import cached_property

import pandas as pd

from dsrepro.experiments.audit.groups import Group, group, is_of_control
from dsrepro.experiments.audit.pairs import Levels, pairs_in
from dsrepro.experiments.audit.parts import Part
from dsrepro.experiments.checking import check_each
from dsrepro.values.finding import Finding
from dsrepro.values.run import Run

Results = list[tuple[Levels, Finding]]


def name_of(setup: Levels) -> str:
    return ", ".join(f"{factor} {level}" for factor, level in setup.items())


def levels_table(parts: Sequence[Part]) -> pd.DataFrame:
    """A row for each setting and a column for each part."""
    columns = {
        part.name: {factor: ", ".join(map(str, levels)) for factor, levels in part.factors.items()}
        for part in parts
    }
    return pd.DataFrame(columns).fillna("")


class Survey:
    """Making one runs every set-up. With a `base`, only what that release does not also do counts."""

    def __init__(
        self, parts: Sequence[Part], *, steps: int, device: str, base: str | None, seed: int, coverings: int
    ) -> None:
        self.base = base
        self._steps = steps
        self._device = device
        self._parts: dict[str, Part] = {}
        self.by_part = {part.name: self._cover(part, seed, coverings) for part in parts}
        self.results = [result for of_part in self.by_part.values() for result in of_part]
        self.cases = {name_of(setup): finding for setup, finding in self.results}
        """A CI service shows each of these as a test."""
        self.pairs = sum(len(part.combinations.pairs) for part in parts)

    def part_of(self, setup: Levels) -> Part:
        return self._parts[name_of(setup)]

    def run_for(self, setup: Levels) -> Run:
        return self.part_of(setup).run_for(setup).but(replay=self._steps, device=self._device)

    @cached_property
    def groups(self) -> list[Group]:
        return group(self.results)

    @property
    def judged_pairs(self) -> int:
        judged = ([setup for setup, found in part if _is_judged(found)] for part in self.by_part.values())
        return sum(len(pairs_in(setups)) for setups in judged)

    @property
    def is_whole(self) -> bool:
        """A set-up that hung or was killed may be this machine's doing, so it rules out a clean bill."""
        ran_out = any(finding.records[0].ran_out for _, finding in self.results)
        return self.judged_pairs >= self.pairs and not ran_out

    @property
    def failing(self) -> int:
        """A set-up with two causes counts once."""
        return len({id(failure.setup) for each in self.groups for failure in each.failures})

    @property
    def matching(self) -> int:
        return sum(finding.verdict == "agrees" for _, finding in self.results)

    @property
    def failing_on_base_too(self) -> int:
        if not self.base or self.groups:
            return 0
        return sum(finding.records[-1].run.release == self.base for _, finding in self.results)

    def unsettled(self) -> pd.DataFrame:
        return pd.DataFrame(
            setup | {"why there is no verdict": finding.summary}
            for setup, finding in self.results
            if finding.departs is None or finding.records[0].ran_out
        )

    def table(self, part: str) -> pd.DataFrame:
        """A row for each set-up, with its verdict and the letters of its causes."""
        rows = [
            setup | {"verdict": finding.verdict.replace("_", " "), "cause": self._letters_of(setup)}
            for setup, finding in self.by_part[part]
        ]
        return pd.DataFrame(rows).sort_values(["stage", "precision", "cause"])

    def _letters_of(self, setup: Levels) -> str:
        return " ".join(
            each.letter for each in self.groups if any(one.setup is setup for one in each.failures)
        )

    def _cover(self, part: Part, seed: int, coverings: int) -> Results:
        setups = [each for turn in range(coverings) for each in part.combinations.cover(seed + turn)]
        first = self._check(part, setups)
        # A crash says nothing of a set-up's other pairs, so those are tried again in other company.
        settled = [(setup, finding.records[0]) for setup, finding in first if finding.departs is not None]
        done = [setup for setup, record in settled if record.finished]
        crashed = [setup for setup, record in settled if not record.finished]
        return first + self._check(part, part.combinations.cover(seed, done=done, unlike=crashed))

    def _check(self, part: Part, setups: list[Levels]) -> Results:
        self._parts.update(dict.fromkeys(map(name_of, setups), part))
        runs = dict(enumerate(map(self.run_for, setups)))
        findings = check_each(runs, causes=not self.base, base=self.base)
        return list(zip(setups, findings.values(), strict=True))


def _is_judged(finding: Finding) -> bool:
    return finding.verdict in ("agrees", "differs") and not is_of_control(finding)
