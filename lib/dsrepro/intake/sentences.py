"""Says which of the version numbers in a line are DeepSpeed's, and which may be."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

# Chinese and Japanese put no space beside a Latin word or a number, so their letters are words of their own.
_LATIN = r"A-Za-z_\u00c0-\u024f"
_WORDS = re.compile(
    r"(?P<bound>(?<![-=])[<>~!]=? ?)?(?<![A-Za-z0-9_])(?<!\d\.)"
    r"[vV]?(?P<version>\d+\.\d+\.(?:\d+|[xX*])|(?<=[vV])0\.\d+)(?!\.?\d)[A-Za-z0-9_+]*"
    rf"|\d(?a:[\w.]*)|(?i:deepspeed)(?=v?\d)|[{_LATIN}][{_LATIN}\d'-]*|[^\W\d{_LATIN}]+|[,;!?。]|\.(?!\S)"
)
_PATH = re.compile(r"(?<![!-~])(?=[!-~]*?[A-Za-z]{2}/[!-~]*?/)[!-~]+")
# Without this or a "v" before it, 0.18 is more likely a loss than a release.
_MOVED_TO = re.compile(r"(?:(?:grad|updat)\w{1,3} to|[级新退][到至]) ?(?=0\.\d)")
_DEEPSPEED = re.compile(r"deepspeed(?:'s|-v?\d+)?|ds")
# These stand between a package and its version, as in "peft was updated from 0.10.0 to 0.11.1".
_LINK = re.compile(
    r"to|from|and|or|vs|versus|v|versions?|release[sd]?|is|was|at|has|been|now|still|back|then|also|"
    r"(?:up|down)grad\w+|updat\w+|pinn\w+|install\w*|bump\w*|revert\w*|switch\w*|roll\w*|mov\w+|"
    r"[版本号升降级更新回退换成到至从由为是用的了和或也]+"
)
# Any other Latin word before a version may be a package, as no list of packages is complete.
_ORDINARY = re.compile(
    r"on|in|with|under|since|until|till|through|before|after|between|than|but|not|while|whereas|when|once|"
    r"if|so|as|for|of|by|unlike|like|including|except|both|only|even|however|although|though|because|yet|"
    r"i|i'm|i've|we|it|that|this|the|an?|us(?:e[sd]?|ing)|tr(?:y|ied|ying)|test(?:ed|ing)|r[au]n(?:ning)?|"
    r"work\w*|fail\w*|fine|ok|okay|good|bad|broken?|breaks|slow\w*|fast\w*|latest|new\w*|old\w*|previous|"
    r"current|going|went|compared|hang\w*|crash\w*|"
    # The words that most often come before a version in German, French, Spanish, Portuguese and Italian.
    r"mit|auf|aber|seit|ab|bei|von|avec|mais|depuis|vers|en|de|la|con|pero|desde|com|mas|para|na|ma|alla"
)
# These are known to be packages wherever they stand, as in "I removed peft and went to 0.11.1".
_PACKAGE = re.compile(
    r"torch[a-z-]+|accelerate|peft|trl|bitsandbytes|datasets|diffusers|tokenizers|vllm|xformers|triton|"
    r"lightning|safetensors|apex|axolotl|ray|wandb|flash[_-]att\w+|deepspeed[_-][a-z]+|mii|"
    r"llama[_-]?factory|(?:ms[_-])?swift|huggingface[_-]hub|sentencepiece|einops|timm|liger[\w-]*|openrlhf|verl"
)
# DeepSpeed's versions all start with 0, and it is years since those of these packages did.
_PAST_ZERO = re.compile(r"(?:py)?torch|transformers|python|cuda|nccl")


class _Word(NamedTuple):
    text: str
    version: str | None


@dataclass
class Named:
    """The versions of one line that are not plainly another package's."""

    deepspeeds: list[str] = field(default_factory=list)
    ownerless: list[str] = field(default_factory=list)
    """No package at all is named before these."""
    doubtful: list[str] = field(default_factory=list)
    """These follow a word that we do not know or an earlier mention of another package, or are not whole."""


def versions_in(line: str) -> Named:
    """A version belongs to the package named just before it, or else to the one that was last spoken of."""
    words = _words_of(line)
    named = Named()
    # Where a version goes if no package stands just before it, and where the next one goes.
    subject = named.ownerless
    owner: list[str] | None = subject
    for index, (word, version) in enumerate(words):
        if version and version.startswith("0."):
            if owner is not None and not _named_after(words, index):
                is_whole = version.count(".") == 2 and version[-1].isdigit()
                (owner if is_whole else named.doubtful).append(version)
            if owner is named.doubtful:
                subject = owner
        elif _DEEPSPEED.fullmatch(word):
            subject = named.deepspeeds
            owner = subject
        elif _PACKAGE.fullmatch(word):
            subject = named.doubtful
            owner = None
        elif version or _is_ordinary(word):
            owner = subject
        elif not (word[0].isdigit() or _LINK.fullmatch(word)):
            owner = named.doubtful
    if any(_DEEPSPEED.fullmatch(word.text) for word in words):
        named.deepspeeds[:0] = named.ownerless
        named.ownerless.clear()
    return named


def _words_of(line: str) -> list[_Word]:
    """A number in a path, or in a requirement such as `>=0.9.3`, names no release that ran."""
    without_paths = _PATH.sub(" ", line)
    matches = _WORDS.finditer(_MOVED_TO.sub(r"\g<0> v", without_paths))
    return [_Word(match[0].lower(), match["version"]) for match in matches if not match["bound"]]


def _is_ordinary(word: str) -> bool:
    """Whether it parts a package from a version. No package has a name that is not ASCII."""
    if _LINK.fullmatch(word):
        return False
    is_punctuation = word in ",.;!?"
    return (
        is_punctuation or not word.isascii() or bool(_ORDINARY.fullmatch(word) or _PAST_ZERO.fullmatch(word))
    )


def _named_after(words: list[_Word], index: int) -> bool:
    """As in "0.11.1 of peft" and "the 0.11.1 peft"."""
    after = [word.text for word in words[index + 1 : index + 4]]
    match after:
        case ["version" | "release", "of", package] | ["of", package, *_]:
            return not _DEEPSPEED.fullmatch(package)
        case ["for" | "的" | "版本的", package, *_]:
            return bool(_PACKAGE.fullmatch(package))
        case [package, *rest]:
            has_own_version = any(word.lstrip("v")[:1].isdigit() for word in rest)
            return bool(_PACKAGE.fullmatch(package)) and not has_own_version
    return False
