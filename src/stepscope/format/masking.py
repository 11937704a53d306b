"""Hide what looks like a secret before a command line or an error message is stored."""

from __future__ import annotations

import re
from collections.abc import Sequence

MASK = "***"

# The word must end the name, so that --max-tokens and --tokenizer stay readable.
_NAME = (
    r"(?:[\w.-]*[_.-])?(?<!pad[_-])(?<![be]os[_-])(?<!unk[_-])"
    r"(?:token|secret|password|passwd|passphrase|pwd|credentials?|auth|authorization"
    r"|(?:api|access|secret|private|auth|wandb)[_-]?(?:key|token))"
)
_FLAG = re.compile(rf"--?{_NAME}", re.IGNORECASE)
_VALUE = r"""(?:"[^"]*"|'[^']*'|[^\s&,"'}]+)"""
_IN_TEXT = (
    re.compile(rf"""((?<![\w.-])-{{0,2}}{_NAME}(?:=|["']\s*:\s*)){_VALUE}""", re.IGNORECASE),
    re.compile(rf"((?<!\S)--{_NAME}\s+)(?!-){_VALUE}", re.IGNORECASE),
    re.compile(r"(://[^/\s:@]*:)[^/\s@]+(?=@)"),
    re.compile(r"(\bBearer\s+)[\w.~+/=-]{8,}"),
    re.compile(r"()\b(?:hf_|sk-|gh[pousr]_|github_pat_|xox[abpr]-)(?=[\w-]*[A-Z0-9])[\w-]{20,}"),
    re.compile(r"()\b(?:AKIA|ASIA)[0-9A-Z]{16}\b"),
)


def mask_text(text: str) -> str:
    for pattern in _IN_TEXT:
        text = pattern.sub(rf"\g<1>{MASK}", text)
    return text


def mask_command(arguments: Sequence[str]) -> list[str]:
    masked = []
    for previous, argument in zip(["", *arguments], arguments):
        name, equals, _ = argument.partition("=")
        if _FLAG.fullmatch(previous) and not argument.startswith("--"):
            masked.append(MASK)
        elif equals and _FLAG.fullmatch(name):
            masked.append(f"{name}={MASK}")
        else:
            masked.append(mask_text(argument))
    return masked
