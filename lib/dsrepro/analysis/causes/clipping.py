"""Which way of clipping turns the right gradient into the one that the engine used?"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from dsrepro.analysis.causes.accounting import TOLERANCES, Account
from dsrepro.analysis.causes.suspect import Remedies, Suspect, by_factor, simplest, with_keys
from dsrepro.analysis.judge.assessment import Assessment
from dsrepro.analysis.judge.checks.gradient import clipping_factors, true_norm
from dsrepro.analysis.judge.measurement import GRADIENT
from dsrepro.values.mirrors import Clipped

_PARTS = {("stage",): "pipeline stage", ("stage", "rank"): "shard", ("name",): "tensor"}


class Candidate(NamedTuple):
    what: str
    tags: frozenset[str]
    rule: Clipped


def suspects(account: Account, with_limit: Callable[[float], Assessment] | None) -> Iterator[Suspect]:
    """`with_limit` runs the same under another clipping limit, where that can be done."""
    fitting = _fitting(account)
    if len(fitting) > 1 and not fitting[0].rule.limit:
        # No clipping at all, or clipping by a smaller norm that stayed below the limit? A lower limit tells.
        probed = with_limit and Account.of(with_limit(account.setup.recipe.clipping / 1000))
        still = _fitting(probed) if probed else []
        shapes = {(each.tags, each.rule.only) for each in still}
        fitting = [each for each in fitting if (each.tags, each.rule.only) in shapes]
    for what, tags, rule in fitting:
        remedies: Remedies = {
            "turning clipping off": with_keys({"gradient_clipping": 0.0}),
            f"giving the config a limit of {rule.limit:.4g}": with_keys({"gradient_clipping": rule.limit}),
        }
        yield Suspect("clipping", what, GRADIENT, rule, remedies, tags=tags)


def _fitting(account: Account) -> list[Candidate]:
    def fits(rule: Clipped) -> bool:
        return all(
            account.explains(factor * account.right, index, TOLERANCES[1])
            for segments, factor in clipping_factors(account.run, account.step.given, account.expected, rule)
            for index in segments
        )

    return [candidate for candidate in _candidates(account) if fits(candidate.rule)]


def _candidates(account: Account) -> Iterator[Candidate]:
    """Those with nothing to fit come first."""
    run, scale = account.run, account.scale()
    if limit := run.setup.recipe.clipping:
        yield Candidate("the gradient is not clipped", frozenset({"none"}), Clipped(0.0))
        what = "a gradient below the clipping limit is scaled up to it"
        yield Candidate(what, frozenset({"upward"}), Clipped(limit, most=1e30))
        for over, part in _PARTS.items():
            if len(pools := run.pools(over)) > 1:
                what = f"each {part} is clipped by its own norm, not the whole gradient's"
                yield Candidate(what, frozenset({"each", *over}), Clipped(limit, over=over))
                for pool in pools if "name" not in over else []:
                    what = f"the norm for clipping counts only {part} {pool[-1]}"
                    yield Candidate(what, frozenset({"one", *over}), Clipped(limit, over=over, only=pool))
    if not 0 < scale < 1:
        return
    size = true_norm(run, account.step.given, account.expected, list(range(len(run.layout))))
    margin = account.eps / 2 + 1e-6
    used = simplest(scale * (size + 1e-6), margin * scale * size)
    told = account.step.rows[0]["grad_norm"] or math.nan
    if (
        limit
        and run.header["settings"].get("clipping", limit) == limit
        and not math.isclose(told, size, rel_tol=8 * margin)
    ):
        factor = simplest(value := (limit / scale - 1e-6) / size, margin * value, account.notable)
        # With a factor of 1 the clipping is right, and only the norm that the engine tells is off.
        if factor != 1:
            words, tags = by_factor(factor, account.notable)
            yield Candidate(f"the norm for clipping is {words}", tags, Clipped(limit, factor))
    # Any shrunken gradient has some norm, but people choose round limits.
    elif used == float(f"{used:.2g}"):
        asked = f"the config asks for {limit:g}" if limit else "the reference does not clip"
        yield Candidate(
            f"the gradient is clipped at {used:g}, where {asked}", frozenset({"limit"}), Clipped(used)
        )
