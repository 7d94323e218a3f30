"""The figure that holds predictions of memory against a card."""

from collections.abc import Mapping

from dsrepro.analysis.memory import Prediction
from dsrepro.contract.memory import GIB
from dsrepro.display import sketch
from dsrepro.display.chart import Chart, canvas
from dsrepro.system.errors import BadInput
from dsrepro.system.wording import rounded


def on_card(
    predictions: Mapping[str, Prediction], caption: str, reported: Mapping[str, float | None] | None = None
) -> Chart:
    """Each prediction's tensors and the allocator's reserve, beside the card's size and `reported` GiB.

    A reading of None is a run that ran out of memory.
    """
    needs = {name: each.need for name, each in predictions.items() if each.need}
    if not needs or len(needs) < len(predictions):
        raise BadInput("on_card takes what memory_of_each gave, and each set-up must have been predicted.")
    tensors = {name: need.tensors / GIB for name, need in needs.items()}
    labels = [rounded(size, 3) for size in tensors.values()]
    reserved = [need.reserved / GIB for need in needs.values()]
    card = next(iter(predictions.values())).records[0].run.gpu_gb
    readings = {name: size for name, size in (reported or {}).items() if name in needs}
    with canvas(height=1.9 + 0.36 * len(needs)) as (figure, axes):
        axes.barh(list(needs), reserved, color="#c3ccd5", label="reserved for them, predicted")
        drawn = axes.barh(list(needs), list(tensors.values()), color="#33424f", label="tensors, predicted")
        axes.bar_label(drawn, labels, label_type="center", color="white")
        if card:
            axes.axvline(card, color="#222222", linestyle="--", linewidth=1.2, label="the card")
        read = {name: size for name, size in readings.items() if size is not None}
        if read:
            axes.plot(list(read.values()), list(read), "D", color="#c4302b", label="reported reading")
        lost = [name for name, size in readings.items() if size is None]
        if lost and card:
            axes.plot([card] * len(lost), lost, "X", color="#c4302b", ms=11, label="reported out of memory")
        axes.set(xlabel="GiB on one GPU", ylim=(len(needs) - 0.4, -0.6))
        axes.grid(axis="y", visible=False)
        figure.legend(loc="outside upper center", ncols=2, frameon=False)
    return Chart(figure, caption, sketch.bars(tensors, labels))
