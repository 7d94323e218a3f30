"""A finding that compares two DeepSpeeds, and says where in the source they part."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from dsrepro.values.excerpt import Excerpt
from dsrepro.values.finding import Finding
from dsrepro.values.place import Place


@dataclass(frozen=True)
class Explanation:
    """Why two releases answer differently."""

    sentence: str = ""
    where: Sequence[Place] = ()
    """Likeliest first."""
    excerpts: Sequence[Excerpt] = ()
    """The changes whose undoing was seen to remove the difference."""


@dataclass(frozen=True, eq=False)
class Located(Finding):
    where: list[Place] = field(default_factory=list, kw_only=True)
    excerpts: list[Excerpt] = field(default_factory=list, kw_only=True, repr=False)
    uncompared: list[str] = field(default_factory=list, kw_only=True)
    """The costs that could not be measured on both."""
    is_of_control: bool = field(default=False, kw_only=True)
    """The head fails the control, so the run that was asked about is not what was judged."""

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {
            "where": [place.to_dict() for place in self.where],
            "excerpts": [asdict(excerpt) for excerpt in self.excerpts],
        }

    def _repr_html_(self) -> str:
        return super()._repr_html_() + "".join(excerpt._repr_html_() for excerpt in self.excerpts)
