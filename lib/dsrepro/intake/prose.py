"""Recognizes what people write between the lines that they paste: captions, and marks of omission."""

import re

FURTHEST_APART = 20
"""With more lines than this between them, settings are not taken to be of one file or command."""
DOTS = r"(?:\.{3,}|。{2,}|[·・]{3,}|⋯+|\. \. \.)"
_OMISSION = re.compile(
    rf"[-(\[<{{ ]*{DOTS}[-)\]>}}., ]*(?:[(\[<].{{0,60}})?|.{{0,20}}(?:省略|同上).{{0,20}}"
    r"|[(\[<【].{0,40}(?i:omitted|snip|truncated|skipped|略).{0,40}[)\]>】]"
)
_LONGEST_CAPTION = 400
# A log's line starts with its time, its level or its rank, and a line of code in a traceback is indented.
_OF_A_PROGRAM = re.compile(
    r"\s{4}|\[(?:\d|rank|default)|\d{2,4}[-/]\d\d[-/]\d\d|\*{3}|\s*\[?(?:DEBUG|INFO|WARN|ERROR|NOTE)"
)
_ENDS_IN_A_COLON = re.compile(r":[*_`]{0,3}(?:</\w{1,10}>)?$")
_SET_AS_A_TITLE = re.compile(
    r"#{1,6} ?\w.*|\*\*[^*]+\*\*|[-=]{2,} ?[^-=\s].*[-=]{2}|【.+】|(?:<details>\s*)?<summary>.*"
)
_SAYS_WHICH_RUN = re.compile(
    r"(?i:before|after|with|without|using)\b(?! (?:init|forw|backw|step|creat|/))[^:=]{0,60}"
    r"|(?i:baseline|ddp|fsdp|(?:zero|stage|run)[- ]?\d)|\w{0,12}[前后]"
)
_NAMES_A_RUN = re.compile(
    r"\b(?:before|after(?! \d)|old|new|good|bad|slow|fast|baseline|ddp|fsdp|pytorch)\b|\b0\.\d+\.\d"
    r"|\b(?:zero|stage|run|exp|test|ds|z|fp|bf|gas)[-_ ]?\d|[之改级新化][前后]",
    re.IGNORECASE | re.ASCII,
)


def names_a_run(caption: str) -> bool:
    """Whether it sets what follows against another run, as "After:" does and "Later on:" does not."""
    return bool(_NAMES_A_RUN.search(caption))


def is_omission(line: str) -> bool:
    """Whether the line stands for text that was left out, as "..." and "(省略)" do."""
    return bool(_OMISSION.fullmatch(line.strip()))


def is_caption(line: str) -> bool:
    """Whether a person wrote the line to say what comes next, as in "After:", "### ZeRO-3" and "升级后"."""
    if len(line) > _LONGEST_CAPTION or _OF_A_PROGRAM.match(line):
        return False
    text = line.strip()
    return bool(
        _ENDS_IN_A_COLON.search(text) or _SET_AS_A_TITLE.fullmatch(text) or _SAYS_WHICH_RUN.fullmatch(text)
    )
