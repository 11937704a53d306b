"""The interface of a rule."""

from __future__ import annotations

import dataclasses
import inspect
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Self, TypeVar

from stepscope.format.errors import StepscopeError, unknown_name
from stepscope.rules.finding import Finding, Severity
from stepscope.store.tables import Tables

_Value = TypeVar("_Value", int, float)


class NoData(Exception):
    """Raised by `findings` when the rule has had nothing to judge. The message says what it needs."""


def parameter(default: _Value, meaning: str, *, least: float = 0, most: float = math.inf) -> _Value:
    """A field that users can set in the rule's table of the settings."""
    return dataclasses.field(default=default, metadata={"meaning": meaning, "range": (least, most)})


@dataclasses.dataclass
class Rule(ABC):
    """Detects one kind of fault. The class's name gives the rule's name, and its docstring the reference.

    A rule is shown each row once, in pieces of any size, and keeps a digest that does not grow with the run.
    Its findings must not depend on where the pieces were cut: then a live run and a recorded one agree.
    """

    name: ClassVar[str]
    explains: ClassVar[tuple[str, ...]] = ()  # The rules whose later findings are this one's symptoms.

    def __init_subclass__(cls) -> None:
        cls.name = re.sub(r"(?<!^)(?=[A-Z])", "_", cls.__name__).lower()

    @abstractmethod
    def observe(self, new: Tables) -> None:
        """Take in the rows that were added since the last call."""

    @abstractmethod
    def findings(self) -> list[Finding]:
        """What is wrong, going by all rows so far. A fault that has since healed is left out."""

    def is_root_cause(self, finding: Finding) -> bool:
        """Whether no other finding can explain this one."""
        return False

    def finding(
        self,
        severity: Severity,
        step: int,
        subject: str,
        *,
        message: str,
        fix: str,
        where: str | None = None,
        **evidence: Any,
    ) -> Finding:
        # Rounded, since a sum's last digits depend on the pieces that it was added up in.
        rounded = {key: float(f"{v:.6g}") if isinstance(v, float) else v for key, v in evidence.items()}
        return Finding(self.name, severity, int(step), subject, message, fix, where, rounded)

    @classmethod
    def description(cls) -> str:
        return inspect.cleandoc(cls.__doc__ or "")

    @classmethod
    def configured(cls, values: Mapping[str, Any]) -> Self:
        known = {field.name: field for field in dataclasses.fields(cls)}
        for name, value in values.items():
            if name not in known:
                raise unknown_name(f"parameter of rule {cls.name}:", name, known)
            whole = isinstance(known[name].default, int)
            least, most = known[name].metadata["range"]
            is_number = isinstance(value, int if whole else (int, float)) and not isinstance(value, bool)
            if not is_number or not least <= value <= most:
                limits = f"of {least} or more" if most == math.inf else f"from {least} to {most}"
                raise StepscopeError(
                    f"parameter {name!r} of rule {cls.name} is {value!r}, "
                    f"but must be a {'whole ' if whole else ''}number {limits}."
                )
        return cls(**values)
