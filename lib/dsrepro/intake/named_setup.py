"""Notes what a thread says of its set-up outside any config: a ZeRO stage, offload, precision, accumulation.

These are only words, found in sentences, code and file names alike. So they are no item of a paste, and a run
that is made from them counts as assumed.
"""

import re
from collections import Counter
from dataclasses import dataclass, field

_LONGEST_LINE = 2000
_NEAR = 30
_DIGIT = r"([0-3])(?!\d|\.\d|[a-z]|_(?:and|init|save|gather|max|param|prefetch|enabled))"
_STAGE = re.compile(rf"(?<![a-z])(?:zero[-_]?|ds_z|zero[-_ ]?stages?[-_ :=]{{0,3}}){_DIGIT}")
# A pipeline and a curriculum have stages too, and a loss can be "zero 2 steps later".
_LOOSE_STAGE = re.compile(rf"(?<![a-z])(?:zero |z|(?<!pipeline )stages?[-_ :=]{{0,3}}){_DIGIT}")
_OF_ZERO = re.compile(r"ZeRO|Zero|ZERO|(?i:deepspeed|offload)")
# Lightning's plain strategy is ZeRO-2.
_PLAIN_STRATEGY = re.compile(r"""strategy[ =:]{1,3}["']?deepspeed(?!\w)""")
_SETTING = re.compile(r"--deepspeed|^\s*deepspeed(?:_config_file)?:|strategy[ =:]|stage ?[=:]")
_PRECISIONS = {
    "bf16": re.compile(r"(?<![a-z/])(?:bf16|bfloat16)(?![/\d])"),
    "fp16": re.compile(r"""(?<![a-z/])(?:fp16|float16|precision[ =:]{1,3}["']?16)(?![/\d])"""),
}
_OFFLOAD = re.compile(r"(?:cpu[ _-]?)?offload\w*")
_ACCUMULATION = re.compile(
    r"(?:accumulation[_ ]steps|accumulate_grad_batches)[\"'`]? ?(=|:|>|of|is|to|) ?(\d{1,5})(?!\d|\.\d)"
)
_BETWEEN_CLAUSES = re.compile(r"[,;。]|[.!?] |\b(?:but|whereas|while|(?:al)?though|however)\b|但")
_COMPARED_WITH = re.compile(r"\b(?:than|unlike|instead of|compared (?:to|with))\b.*")
_GOES_WELL = re.compile(r"\b(?:works?|worked|fine|ok|okay|normal(?:ly)?|well)\b|正常|没有?问题")
_DENIED = re.compile(r"\b(?:not|never|cannot|longer)\b|n't|不|无法")
_OFF_BEFORE = re.compile(r"(?:\b(?:no|not|without|disabl\w+)|不用|不开|关闭)[ _`-]*(?:using )?$")
_OFF_AFTER = re.compile(r"""["'` ]*(?:[:=]|is)?["'` ]*(?:false|none|null|no|off|disabled)\b""")


@dataclass
class NamedSetup:
    """Clauses that tell of a run which goes well are left out, as that is not the run to repeat."""

    stage_lines: dict[int, int] = field(default_factory=dict)
    """Each stage has the first line that names it."""
    offloads: bool = False
    accumulation: int | None = None
    _title_line: int = 0
    _set_stages: set[int] = field(default_factory=set)
    _stages: Counter[int] = field(default_factory=Counter)
    _precisions: Counter[str] = field(default_factory=Counter)

    @property
    def stage(self) -> int | None:
        """The title decides, else a flag or an argument, else what is named most often."""
        titled = [stage for stage, line in self.stage_lines.items() if line == self._title_line]
        candidates = titled or [stage for stage in self.stage_lines if stage in self._set_stages]
        return max(candidates or self.stage_lines, key=self._stages.__getitem__, default=None)

    @property
    def precision(self) -> str | None:
        return max(self._precisions, key=self._precisions.__getitem__, default=None)

    def feed(self, number: int, line: str) -> None:
        if not line.strip() or len(line) > _LONGEST_LINE:
            return
        self._title_line = self._title_line or number
        speaks_of_zero = bool(_OF_ZERO.search(line))
        # A traceback passes through files that are named for features which may be off.
        is_frame = 'File "' in line
        for whole_clause in _BETWEEN_CLAUSES.split(line.lower()):
            clause = _COMPARED_WITH.sub("", whole_clause)
            if _GOES_WELL.search(clause) and not _DENIED.search(clause):
                continue
            self._read_stages(number, clause, speaks_of_zero)
            if not is_frame:
                self._read_settings(clause)

    def _read_stages(self, number: int, clause: str, speaks_of_zero: bool) -> None:
        matches = _switched_on(_STAGE, clause)
        if speaks_of_zero and not matches:
            matches = _switched_on(_LOOSE_STAGE, clause)
        stages = [int(match[1]) for match in matches]
        if _PLAIN_STRATEGY.search(clause):
            stages.append(2)
        for stage in stages:
            self.stage_lines.setdefault(stage, number)
        self._stages.update(stages)
        if _SETTING.search(clause):
            self._set_stages.update(stages)

    def _read_settings(self, clause: str) -> None:
        self._precisions.update(name for name, words in _PRECISIONS.items() if _switched_on(words, clause))
        if _switched_on(_OFFLOAD, clause):
            self.offloads = True
        found = _ACCUMULATION.search(clause)
        if found:
            steps = int(found[2]) + 1 if found[1] == ">" else int(found[2])
            # A thread that names several complains of the run that accumulates.
            self.accumulation = max(steps, self.accumulation or 1)


def _switched_on(pattern: re.Pattern[str], clause: str) -> list[re.Match[str]]:
    """This leaves out a mention such as "without offload" or "fp16: false"."""
    matches = []
    for match in pattern.finditer(clause):
        is_denied = _OFF_BEFORE.search(clause, max(0, match.start() - _NEAR), match.start())
        if not (is_denied or _OFF_AFTER.match(clause, match.end())):
            matches.append(match)
    return matches
