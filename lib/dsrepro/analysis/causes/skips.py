"""What a skipped step does to the optimizer's state. It is seen, so nothing is fitted."""

from collections.abc import Iterator

from dsrepro.analysis.causes.suspect import Suspect
from dsrepro.analysis.judge.assessment import Assessment
from dsrepro.analysis.judge.measurement import SKIPPED_STATE
from dsrepro.analysis.judge.wording import describe
from dsrepro.values.mirrors import Mirror


def suspects(assessment: Assessment) -> Iterator[Suspect]:
    for row in assessment.departures:
        if row.quantity == SKIPPED_STATE:
            tags = frozenset([str(row.fault), row.tensor])
            yield Suspect("skipped step", describe(row), frozenset(), Mirror(), tags=tags)
