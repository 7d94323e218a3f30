"""Notes what a reporter's own sentences speak of, from which triage takes the complaint."""

import builtins
import re
from collections import Counter
from dataclasses import dataclass, field

from dsrepro.contract.cards import Mention, mentions
from dsrepro.intake.items import Found, Item

# MERGED: (was topics.py) Notes what a reporter's own sentences speak of, from which triage takes the
# MERGED: complaint.


LAST_LINE_READ = 2000
_LONGEST_SENTENCE = 2000
_BUILT_IN = [name.lower() for name in dir(builtins) if name.endswith("Error") and name != "MemoryError"]
_TOPICS = {
    "hang": r"\bhang(?:s|ing|ed)?\b|\bhung\b|\bfreezes\b(?! (?:the|all|some)\b)|\bstuck\b(?! at \d)"
    r"|deadlock|\bstalls?\b|time[sd]? ?out|卡住|卡死|死锁|挂起|超时",
    "crash": rf"\bcrash|segfault|segmentation fault|\b(?:{'|'.join(_BUILT_IN)})\b|报错|崩溃"
    # MeanSquaredError is no exception, so another name counts only as a traceback or a sentence puts it.
    r"|\b(?!outofmemory)[a-z]+(?:error|exception): [^\d\s]"
    r"|(?:rais|throw)\w* (?:an? )?`?\w*(?:error|exception)",
    # These say that something broke, and leave open what.
    "failure": r"(?<!squared )(?<!rounding )(?<!relative )(?<!absolute )(?<!word )\berrors?\b(?! rate)"
    r"|[a-z](?:error|exception)\b|\bexception|\bfail|incompatib|\bassertion|\bcan(?:not|'t| not)\b"
    r"|(?:not|n't) work|错误|失败|无法",
    "memory": r"\boom\b|(?<!illegal )memory|\bvram\b|显存|内存",
    "checkpoint": r"zero_to_fp32|\bresum|(?<!gradient.)(?<!activation.)checkpoints?\b"
    r"|\bsav(?:e[sd]?|ing) (?:(?:the|my|an?|only|part|of) ){0,4}(?:model|weight)"
    r"|save_(?:pretrained|model|16bit)|断点|续训|保存的",
    "nan": r"\bnans?\b|\binf\b|overflow|loss scale already|溢出",
    # These are the roots of 2 and 3, which DeepSpeed logs for two or three groups that are not finite.
    "stand-in norm": r"norm\D{0,30}1\.(?:414|732)|1\.(?:414|732)\d*\D{0,30}norm",
    "speed": r"\bslow|\bspeed|throughput|\bfaster\b|[变很更]慢|速度",
    "loss": r"\bloss(?!\.backward| backward)|accuracy|converg|diverg|grad(?:ient)?[ _]norm"
    r"|\btrain\w* (?:\w+ ){0,2}(?:wrongly|incorrectly)|(?:not|n't) (?:learn|updat)"
    r"|\bgradients\b|精度|收敛|损失",
    # These say what may bring a hang on, or which way of saving is meant.
    "skipped module": r"\bimages?\b|vision|text-only|multi-?modal|unused (?:param|module|layer)"
    r"|\bexperts?\b|\bmoe\b|多模态|图片",
    "save": r"\bsav(?:e|es|ing)\b|save_|保存",
    "evaluation": r"\beval|validat|\bgenerat|评估|验证",
    "last batch": r"last (?:batch|step)|end of (?:the |an |each )?(?:first )?epoch|uneven|最后一个"
    r"|(?:different|unequal) numbers? of (?:batches|samples)|fewer batches",
    "fp32 export": r"zero_to_fp32",
    "16-bit export": r"save_(?:pretrained|model|16bit)|gather_16bit",
    "fewer ranks": r"universal|(?:different|fewer|another) (?:number of )?(?:gpus|world)",
}
_PATTERNS = {topic: re.compile(pattern) for topic, pattern in _TOPICS.items()}
# What learns slowly needs more steps, and each of those may be as fast as ever.
_PACE_OF_LEARNING = re.compile(
    r"\b(?:learns?|converg\w+) (?:\w+ ){0,2}(?:slow\w*|faster)|\bslow\w* converg\w+"
)
# Settings, code and logs are no sentences, also where they stand outside a code block.
_NO_SENTENCE = re.compile(
    r"""^\s*(?:[\[{}"']|File |Traceback|\w+ ?[:=] ?\S*$|\d{2,4}[-/:]\d\d)| --\w|["']: | \.{3,} |    \S"""
)
_SENTENCE = re.compile(r"[A-Za-z]{2,}\W+[A-Za-z]{2,}|[\u4e00-\u9fff]{2}")


@dataclass
class Topics:
    title: set[str] = field(default_factory=set)
    """These are the topics of the first sentence."""
    sentences: Counter[str] = field(default_factory=Counter)
    """So many sentences speak of each."""
    is_in_code: bool = False
    _has_title: bool = False

    def feed(self, text: str) -> None:
        if text.count("```") % 2:
            self.is_in_code = not self.is_in_code
            return
        text = re.sub(r"\[(?:BUG|REQUEST|QUESTION)\]", "", text, count=1, flags=re.IGNORECASE).strip("\n")
        if (
            self.is_in_code
            or len(text) > _LONGEST_SENTENCE
            or _NO_SENTENCE.search(text)
            or not _SENTENCE.search(text)
        ):
            return
        lowered = _PACE_OF_LEARNING.sub("converges", text.lower())
        spoken_of = {topic for topic, pattern in _PATTERNS.items() if pattern.search(lowered)}
        self.sentences.update(spoken_of)
        if not self._has_title:
            self._has_title = True
            self.title = spoken_of


# MERGED: (was named_setup.py) Notes what a thread says of its set-up outside any config: a ZeRO stage,
# MERGED: offload, precision, accumulation.  These are only words, found in sentences, code and file names
# MERGED: alike. So they are no item of a paste, and a run that is made from them counts as assumed.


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


# MERGED: (was named_cards.py) Notes which GPUs a paste names, in its sentences and in what nvidia-smi and
# MERGED: collect_env print.


LAST_LINE_WITH_A_CARD = 5000
_LONGEST_LINE_WITH_A_CARD, _MOST_CARDS = 2000, 8
# This is far cheaper than the search for each name, and most lines of a log fail it.
_MAY_NAME_ONE = re.compile(r"[ABHLPTVabhlptv][1-8]\d{0,3}(?!\d)|[2-5]0[89]0|6000")
# DeepSpeed's issue template has an example, which many reporters leave in.
_EXAMPLE = re.compile(r"\[e\.g\.[^]]{0,200}\]?")
# A card's name inside a path or a host's name may be of another machine.
_IN_A_NAME = re.compile(r"\S{0,200}[/@]\S{0,200}\Z")


@dataclass
class NamedCards:
    lines: dict[Mention, int] = field(default_factory=dict)
    """Each has the first line that names it."""

    def feed(self, number: int, line: str) -> None:
        if number > LAST_LINE_WITH_A_CARD or len(self.lines) >= _MOST_CARDS or not _MAY_NAME_ONE.search(line):
            return
        text = _EXAMPLE.sub("", line[:_LONGEST_LINE_WITH_A_CARD])
        for mention, found in mentions(text):
            # "3090" alone is as likely a count or a port, so a word or a size must go with it.
            is_number = found[0].isdigit() and not re.search(r"GPU|NVIDIA|GeForce|卡|\d ?[x*\u00d7]", text)
            is_link = text.endswith("#", 0, found.start()) or _IN_A_NAME.search(text, 0, found.start())
            if not (is_number or is_link):
                self.lines.setdefault(mention, number)


# MERGED: (was model_names.py) Reads which model a paste trains and on how many tokens, from a command, a
# MERGED: YAML file or Python.


KIND = "model"
_GIVEN = r"""["']?(?:\s{0,8}[=:]\s{0,8}|(?<=\w) {1,8})"""
_MODEL = re.compile(
    r"(?:(?:--|(?<!(?a:[\w.-])))(?i:(?:base_)?model(?:_name|_id|_path)?(?:_or_path)?)"
    + _GIVEN
    + r"""|(?<!Tokenizer)(?<!Processor)\.from_pretrained\(\s{0,8}(?=["']))"""
    + r"""["']?(?P<name>[\w~./-]{1,200})(?=["'`,;。]|\s|$)"""
)
_LENGTH = re.compile(
    r"(?<!(?a:[\w.]))"
    r"(?i:(?:model_)?max[_-](?:seq[_-])?len(?:gth)?|seq(?:uence)?[_-]len(?:gth)?|cutoff_len|block_size)"
    + _GIVEN
    + r"""["']?(\d{1,7})(?=["'`,;)}。]|\.?\s*(?:\\|$)|\s+[-\w])"""
)
_HUB_NAME = re.compile(r"(?:[A-Za-z0-9][\w-]{0,95}/)?[A-Za-z0-9](?:[\w.-]{0,94}[A-Za-z0-9])?", re.ASCII)
_MOST_MODELS = 8


def is_hub_name(name: str) -> bool:
    """By its form alone. A relative path can have it too, so such a name must never be opened as one."""
    return bool(_HUB_NAME.fullmatch(name)) and ".." not in name and "--" not in name


class ModelNames:
    """A path is never kept, as it may be private."""

    def __init__(self, found: Found) -> None:
        self._found = found
        self._names: dict[str, None] = {}
        self._lengths: dict[int, None] = {}
        self._line, self._has_path = 0, False

    def feed(self, number: int, live: str) -> None:
        for found in _MODEL.finditer(live):
            name = found["name"]
            if not _is_setting(found) or len(self._names) >= _MOST_MODELS:
                continue
            # With no owner, it must at least look unlike a variable.
            if is_hub_name(name) and ("/" in name or re.search(r"^[^._]*(?:-|[a-z]\d)", name)):
                self._names[name] = None
            elif "/" in name:
                self._has_path = True
            else:
                continue
            self._line = self._line or number
        for found in _LENGTH.finditer(live):
            if _is_setting(found) and int(found[1]) and len(self._lengths) < _MOST_MODELS:
                self._lengths[int(found[1])] = None
                self._line = self._line or number

    def finish(self) -> None:
        if self._line:
            values = {"name": list(self._names), "tokens": list(self._lengths), "is_a_path": self._has_path}
            notes = ["A length is the most that the script allows. Its batches may be shorter."]
            self._found.add(Item(KIND, self._line, values, notes if self._lengths else []))


def _is_setting(found: re.Match[str]) -> bool:
    """After a space alone, only a flag's value counts: a sentence may say "the model gpt2 works"."""
    is_flag = found[0].startswith("--") or found.string.endswith("--", 0, found.start())
    return is_flag or any(mark in found[0] for mark in "=:(")
