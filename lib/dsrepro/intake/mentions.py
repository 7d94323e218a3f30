"""What does a thread mention, apart from the configs and logs that it holds?

    Topics      What the reporter's sentences speak of, from which triage takes the complaint.
    NamedSetup  A ZeRO stage, offload, precision and accumulation that are named outside any config.
    NamedCards  The GPUs in its sentences, and in what nvidia-smi and collect_env print.
    ModelNames  The model and the length of its samples, from a command, a YAML file or Python.

The scanner feeds each of them lines. The first three only find words, in sentences, code and file names
alike. So they make no item, and a run that is made from them counts as assumed.
"""

import builtins
import re
from collections import Counter
from dataclasses import dataclass, field

from dsrepro.contract.cards import Mention, mentions
from dsrepro.intake.items import Item, ItemCollector

# For Topics.
LAST_LINE_READ = 2000
_LONGEST_SENTENCE = 2000
_BUILT_IN_ERRORS = [
    name.lower() for name in dir(builtins) if name.endswith("Error") and name != "MemoryError"
]
# Each pattern is searched in a sentence in lower case.
_TOPICS = {
    "hang": r"\bhang(?:s|ing|ed)?\b|\bhung\b|\bfreezes\b(?! (?:the|all|some)\b)|\bstuck\b(?! at \d)"
    r"|deadlock|\bstalls?\b|time[sd]? ?out|卡住|卡死|死锁|挂起|超时",
    "crash": rf"\bcrash|segfault|segmentation fault|\b(?:{'|'.join(_BUILT_IN_ERRORS)})\b|报错|崩溃"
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
_TOPIC_PATTERNS = {topic: re.compile(pattern) for topic, pattern in _TOPICS.items()}
# `converges slowly` is about the loss and not the speed: each step may be as fast as ever.
_PACE_OF_LEARNING = re.compile(
    r"\b(?:learns?|converg\w+) (?:\w+ ){0,2}(?:slow\w*|faster)|\bslow\w* converg\w+"
)
# Settings, code and logs are no sentences, even outside a code block: `"stage": 3`, `lr = 1e-5` or
# `run.sh --bf16`.
_NO_SENTENCE = re.compile(
    r"""^\s*(?:[\[{}"']|File |Traceback|\w+ ?[:=] ?\S*$|\d{2,4}[-/:]\d\d)| --\w|["']: | \.{3,} |    \S"""
)
# Two words in a row, or two Chinese characters: `it hangs`.
_SENTENCE = re.compile(r"[A-Za-z]{2,}\W+[A-Za-z]{2,}|[\u4e00-\u9fff]{2}")

# For NamedSetup. Most of these see one clause in lower case.
_LONGEST_LINE = 2000
_NEAR = 30
# This leaves out the names of options, such as zero3_init_flag.
_STAGE_DIGIT = r"([0-3])(?!\d|\.\d|[a-z]|_(?:and|init|save|gather|max|param|prefetch|enabled))"
# Such as `zero3`, `ds_z2` or `zero_stage: 1`.
_STAGE = re.compile(rf"(?<![a-z])(?:zero[-_]?|ds_z|zero[-_ ]?stages?[-_ :=]{{0,3}}){_STAGE_DIGIT}")
# `stage 2` and `zero 2` count only in a line that speaks of ZeRO. A pipeline and a curriculum have stages
# too, and a loss can be "zero 2 steps later".
_LOOSE_STAGE = re.compile(rf"(?<![a-z])(?:zero |z|(?<!pipeline )stages?[-_ :=]{{0,3}}){_STAGE_DIGIT}")
_SPEAKS_OF_ZERO = re.compile(r"ZeRO|Zero|ZERO|(?i:deepspeed|offload)")
# Lightning's plain strategy is ZeRO-2.
_PLAIN_STRATEGY = re.compile(r"""strategy[ =:]{1,3}["']?deepspeed(?!\w)""")
# A flag or an argument, which outweighs a sentence: `--deepspeed zero3.json` or `stage=2`.
_SETS_STAGE = re.compile(r"--deepspeed|^\s*deepspeed(?:_config_file)?:|strategy[ =:]|stage ?[=:]")
_PRECISIONS = {
    "bf16": re.compile(r"(?<![a-z/])(?:bf16|bfloat16)(?![/\d])"),
    "fp16": re.compile(r"""(?<![a-z/])(?:fp16|float16|precision[ =:]{1,3}["']?16)(?![/\d])"""),
}
_OFFLOAD = re.compile(r"(?:cpu[ _-]?)?offload\w*")
# Such as `gradient_accumulation_steps=4` or `accumulation steps > 1`.
_ACCUMULATION = re.compile(
    r"(?:accumulation[_ ]steps|accumulate_grad_batches)[\"'`]? ?(=|:|>|of|is|to|) ?(\d{1,5})(?!\d|\.\d)"
)
_BETWEEN_CLAUSES = re.compile(r"[,;。]|[.!?] |\b(?:but|whereas|while|(?:al)?though|however)\b|但")
# What the run is compared with is not its own set-up: `than with zero2`.
_COMPARED_WITH = re.compile(r"\b(?:than|unlike|instead of|compared (?:to|with))\b.*")
_GOES_WELL = re.compile(r"\b(?:works?|worked|fine|ok|okay|normal(?:ly)?|well)\b|正常|没有?问题")
_DENIED = re.compile(r"\b(?:not|never|cannot|longer)\b|n't|不|无法")
# What stands before a setting that is off: `without ` or `not using `.
_OFF_BEFORE = re.compile(r"(?:\b(?:no|not|without|disabl\w+)|不用|不开|关闭)[ _`-]*(?:using )?$")
# What follows a setting that is off: `": false` or ` is disabled`.
_OFF_AFTER = re.compile(r"""["'` ]*(?:[:=]|is)?["'` ]*(?:false|none|null|no|off|disabled)\b""")

# For NamedCards.
_LAST_LINE_WITH_A_CARD = 5000
_LONGEST_LINE_WITH_A_CARD = 2000
_MOST_CARDS = 8
# This is far cheaper than the search for each name, and most lines of a log fail it.
_MAY_NAME_A_CARD = re.compile(r"[ABHLPTVabhlptv][1-8]\d{0,3}(?!\d)|[2-5]0[89]0|6000")
# DeepSpeed's issue template has an example, which many reporters leave in.
_EXAMPLE = re.compile(r"\[e\.g\.[^]]{0,200}\]?")
# A card's name inside a path or a host's name may be of another machine.
_IN_A_NAME = re.compile(r"\S{0,200}[/@]\S{0,200}\Z")

# For ModelNames.
MODEL = "model"
_BEFORE_A_VALUE = r"""["']?(?:\s{0,8}[=:]\s{0,8}|(?<=\w) {1,8})"""
# Such as `--model_name_or_path acme/tiny-1b`, `base_model: tiny-1b` or
# `AutoModel.from_pretrained("acme/tiny")`.
_MODEL = re.compile(
    r"(?:(?:--|(?<!(?a:[\w.-])))(?i:(?:base_)?model(?:_name|_id|_path)?(?:_or_path)?)"
    + _BEFORE_A_VALUE
    + r"""|(?<!Tokenizer)(?<!Processor)\.from_pretrained\(\s{0,8}(?=["']))"""
    + r"""["']?(?P<name>[\w~./-]{1,200})(?=["'`,;。]|\s|$)"""
)
# Such as `--max_seq_length 2048` or `cutoff_len: 1024`.
_LENGTH = re.compile(
    r"(?<!(?a:[\w.]))"
    r"(?i:(?:model_)?max[_-](?:seq[_-])?len(?:gth)?|seq(?:uence)?[_-]len(?:gth)?|cutoff_len|block_size)"
    + _BEFORE_A_VALUE
    + r"""["']?(\d{1,7})(?=["'`,;)}。]|\.?\s*(?:\\|$)|\s+[-\w])"""
)
# Such as `acme/tiny-1b` or `gpt2`.
_HUB_NAME = re.compile(r"(?:[A-Za-z0-9][\w-]{0,95}/)?[A-Za-z0-9](?:[\w.-]{0,94}[A-Za-z0-9])?", re.ASCII)
_MOST_MODELS = 8


@dataclass
class Topics:
    """Counts what the reporter's own sentences speak of."""

    title: set[str] = field(default_factory=set)
    """These are the topics of the first sentence."""
    sentences: Counter[str] = field(default_factory=Counter)
    """This counts the sentences that speak of each topic."""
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
        spoken_of = {topic for topic, pattern in _TOPIC_PATTERNS.items() if pattern.search(lowered)}
        self.sentences.update(spoken_of)
        if not self._has_title:
            self._has_title = True
            self.title = spoken_of


@dataclass
class NamedSetup:
    """The set-up that a thread names. A clause about a run that goes well is left out: it is not the run to
    repeat.
    """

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
        """The title decides, or else a flag or an argument, or else the stage that is named most often."""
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
        speaks_of_zero = bool(_SPEAKS_OF_ZERO.search(line))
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
        if _SETS_STAGE.search(clause):
            self._set_stages.update(stages)

    def _read_settings(self, clause: str) -> None:
        self._precisions.update(name for name, words in _PRECISIONS.items() if _switched_on(words, clause))
        if _switched_on(_OFFLOAD, clause):
            self.offloads = True
        match = _ACCUMULATION.search(clause)
        if match:
            relation, count = match.groups()
            steps = int(count) + 1 if relation == ">" else int(count)
            # A thread that names several complains of the run that accumulates.
            self.accumulation = max(steps, self.accumulation or 1)


def _switched_on(pattern: re.Pattern[str], clause: str) -> list[re.Match[str]]:
    """Returns the pattern's matches, except those such as "without offload" or "fp16: false"."""
    matches = []
    for match in pattern.finditer(clause):
        is_denied = _OFF_BEFORE.search(clause, max(0, match.start() - _NEAR), match.start())
        if not (is_denied or _OFF_AFTER.match(clause, match.end())):
            matches.append(match)
    return matches


@dataclass
class NamedCards:
    """The GPUs that a paste names."""

    lines: dict[Mention, int] = field(default_factory=dict)
    """Each card has the first line that names it."""

    def feed(self, number: int, line: str) -> None:
        if (
            number > _LAST_LINE_WITH_A_CARD
            or len(self.lines) >= _MOST_CARDS
            or not _MAY_NAME_A_CARD.search(line)
        ):
            return
        text = _EXAMPLE.sub("", line[:_LONGEST_LINE_WITH_A_CARD])
        for mention, match in mentions(text):
            # "3090" alone is as likely a count or a port, so a word or a size must go with it.
            is_number = match[0].isdigit() and not re.search(r"GPU|NVIDIA|GeForce|卡|\d ?[x*\u00d7]", text)
            is_link = text.endswith("#", 0, match.start()) or _IN_A_NAME.search(text, 0, match.start())
            if not (is_number or is_link):
                self.lines.setdefault(mention, number)


class ModelNames:
    """Reads which model is trained, and on how many tokens. A path is never kept, as it may be private."""

    def __init__(self, match: ItemCollector) -> None:
        self._collector = match
        # Both dicts serve as ordered sets.
        self._names: dict[str, None] = {}
        self._lengths: dict[int, None] = {}
        self._line = 0
        self._has_path = False

    def feed(self, number: int, uncommented: str) -> None:
        for match in _MODEL.finditer(uncommented):
            name = match["name"]
            if not _is_setting(match) or len(self._names) >= _MOST_MODELS:
                continue
            # With no owner, it must at least look unlike a variable.
            if is_hub_name(name) and ("/" in name or re.search(r"^[^._]*(?:-|[a-z]\d)", name)):
                self._names[name] = None
            elif "/" in name:
                self._has_path = True
            else:
                continue
            self._line = self._line or number
        for match in _LENGTH.finditer(uncommented):
            if _is_setting(match) and int(match[1]) and len(self._lengths) < _MOST_MODELS:
                self._lengths[int(match[1])] = None
                self._line = self._line or number

    def finish(self) -> None:
        if self._line:
            values = {"name": list(self._names), "tokens": list(self._lengths), "is_a_path": self._has_path}
            notes = ["A length is the most that the script allows. Its batches may be shorter."]
            self._collector.add(Item(MODEL, self._line, values, notes if self._lengths else []))


def is_hub_name(name: str) -> bool:
    """Whether the name has the form of one on the Hub. A relative path can too, so never open it as one."""
    return bool(_HUB_NAME.fullmatch(name)) and ".." not in name and "--" not in name


def _is_setting(match: re.Match[str]) -> bool:
    """After a space alone, only a flag's value counts: a sentence may say "the model gpt2 works"."""
    is_flag = match[0].startswith("--") or match.string.endswith("--", 0, match.start())
    return is_flag or any(mark in match[0] for mark in "=:(")
