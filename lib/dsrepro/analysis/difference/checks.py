"""Says what a comparison of two runs has shown of each check."""

from dsrepro.analysis.difference import words
from dsrepro.analysis.difference.comparison import Comparison, Quantity
from dsrepro.system.wording import counted
from dsrepro.values.checks import Check, Name

_CHECK_OF: dict[Quantity, Name] = {
    Quantity.LOSS: "forward",
    Quantity.NORM: "gradient",
    Quantity.UPDATE: "update",
    Quantity.WEIGHTS: "update",
}


def with_the_parting(checks: list[Check], comparison: Comparison, sides: tuple[str, str]) -> list[Check]:
    """The check in which the runs first part has failed."""
    gap = comparison.parting
    assert gap
    said = words.described(gap, *sides)
    failed = Check(_CHECK_OF[gap.quantity], "failed", f"{said[0].upper()}{said[1:]}.")
    return [failed if each.name == failed.name else each for each in checks]


def left_open(checks: list[Check], settings: str) -> list[Check]:
    """What passed with the settings off is not known with them on."""
    reason = f"It was made only with {settings} off."
    return [
        each if each.result == "not_run" else Check(each.name, "not_run", reason)
        for each in checks
        if each.name != "ending"
    ]


def carried_over(checks: list[Check], comparison: Comparison, settings: str) -> list[Check]:
    """A check that passed with the settings off holds with them on, as far as the runs' numbers match."""
    passed = {each.name for each in checks if each.result == "passed"}
    carried = {each.name: each for each in left_open(checks, settings)}
    for quantity in (Quantity.LOSS, Quantity.NORM, Quantity.UPDATE):
        name = _CHECK_OF[quantity]
        steps = sum(gap.quantity is quantity for gap in comparison.gaps)
        if steps and name in passed:
            scope = f"Only the {quantity}, against the run with {settings} off, in {counted(steps, 'step')}."
            carried[name] = Check(name, "passed", scope)
    return list(carried.values())
