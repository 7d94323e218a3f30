"""Notes what a reporter's own sentences speak of, from which triage takes the complaint."""

import builtins
import re
from collections import Counter
from dataclasses import dataclass, field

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
