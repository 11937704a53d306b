from __future__ import annotations

import collections
import re
from dataclasses import dataclass

from stepscope.format.errors import StepscopeError
from stepscope.rules.finding import Finding
from stepscope.rules.progress import ModelKey
from stepscope.rules.rule import NoData, Rule, parameter
from stepscope.store.tables import Event, Tables

_SAMPLES = 8


@dataclass
class NlpSequenceRatio(Rule):
    """Most of the model's input tokens are padding.

    **Harm.** Most of the work is spent on nothing. If the loss counts the padding too, it looks better than it is.

    **Fix.** Pad each batch only to its longest sequence, group sequences by length, or pack them.

    **What can fool it.** It takes the most frequent token for the padding. That costs time but need not be wrong, so it
    is a note, and a warning only for tokens that you name.
    """

    tensor_regex: str = parameter("", "only an input whose name contains a match")
    token_values: str = parameter("", "the padding tokens, such as 0,50256. By default the most frequent token")
    token_thresholds_percent: str = parameter("80", "for each of them, the percent of the input that is too much")

    def __post_init__(self) -> None:
        try:
            self._tokens = [int(token) for token in self.token_values.split(",") if token.strip()]
            self._limits = [float(limit) for limit in self.token_thresholds_percent.split(",")]
        except ValueError:
            raise StepscopeError(
                'the token parameters of rule nlp_sequence_ratio must be lists of numbers, as "0,1".'
            ) from None
        self._recent: dict[ModelKey, collections.deque[Event]] = {}

    def observe(self, new: Tables) -> None:
        for event in new.events("tokens"):
            if re.search(self.tensor_regex, event.subject):
                key = (event.worker, event.attempt, event.data["model"])
                self._recent.setdefault(key, collections.deque(maxlen=_SAMPLES)).append(event)

    def findings(self) -> list[Finding]:
        ready = [list(events) for events in self._recent.values() if len(events) == _SAMPLES]
        if not ready:
            raise NoData(f"it needs {_SAMPLES} sampled batches of token ids")
        return [finding for events in ready if (finding := self._judge(events))]

    def _judge(self, events: list[Event]) -> Finding | None:
        shares: dict[int, float] = collections.defaultdict(float)
        for token, share in (pair for event in events for pair in event.data["frequent"]):
            shares[token] += 100 * share / len(events)
        for place, token in enumerate(self._tokens or [max(shares, key=shares.__getitem__)]):
            if shares[token] > self._limits[min(place, len(self._limits) - 1)]:
                return self.finding(
                    "warning" if self._tokens else "info",
                    events[0].step,
                    events[0].subject,
                    message=f"{shares[token]:.0f}% of the input is token {token}, which looks like padding.",
                    fix="Pad each batch only to its longest sequence, group sequences by length, or pack them.",
                    worker=events[0].worker,
                    attempt=events[0].attempt,
                    token=token,
                    percent=shares[token],
                )
        return None
