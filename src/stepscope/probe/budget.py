"""Decides which steps get statistics, from what recording has really cost so far."""

from __future__ import annotations

from stepscope.format.settings import Settings

OPENING_SECONDS = 1.0
FLOOR_SECONDS_PER_PERCENT = 150e-6  # A step this short is allowed more than its share.
MARGIN = 0.7  # Some of our cost, such as evicted caches, escapes our own clock.


class Budget:
    """A step earns its share of time, and pays what we took. What is left over buys sampled steps."""

    def __init__(self, settings: Settings) -> None:
        self._percent = settings.budget_percent
        self._every = settings.stats_every
        self._opening = OPENING_SECONDS
        self._credit = 0.0
        self._allowance = 0.0
        self._plain_cost = 0.0
        self._sample_cost = 0.0
        self._last_sample = -1
        self._elapsed = self._since_sample = 0.0
        self._alarmed = False
        self._next_alarm, self._alarm_pause = 0, 2

    def pay(self, step: int, seconds: float, cost: float, sampled: bool) -> None:
        """Account for a finished step that took `seconds`, of which `cost` were ours."""
        self._allowance = MARGIN * self._percent * max((seconds - cost) / 100, FLOOR_SECONDS_PER_PERCENT)
        self._elapsed += seconds
        if sampled:
            self._last_sample, self._since_sample, self._alarmed = step, 0.0, False
            self._sample_cost = cost
            from_opening = min(cost, self._opening)
            self._opening -= from_opening
            cost -= from_opening
        else:
            self._since_sample += seconds
            self._plain_cost += (min(cost, 2 * self._allowance) - self._plain_cost) / 8
        self._credit = min(max(self._credit + self._allowance - cost, -self._sample_cost), 2 * self._sample_cost)

    def alarm(self, step: int) -> None:
        """Vitals look wrong: sample the next step. Trouble that lasts is sampled ever less often."""
        if step >= self._next_alarm:
            self._alarmed = True
            calm = step - self._next_alarm > 8 * self._alarm_pause
            self._alarm_pause = max(self._alarm_pause // 2, 2) if calm else self._alarm_pause * 2
            self._next_alarm = step + self._alarm_pause

    def wants_sample(self, step: int) -> bool:
        last = self._last_sample
        if self._alarmed:
            return True
        if self._every:
            return step % self._every == 0
        if step > 2 * last:  # However dear a sample is, the run has a few.
            return True
        if self._opening > self._sample_cost and step > last + last // 8:
            return True
        # A long run is sampled less often than it could afford, to keep it small on disk.
        pause = min(max(self._elapsed / 200, 0.5), 60.0)
        return self._credit >= self._sample_cost and self._since_sample >= pause

    def affords(self, cost: float) -> bool:
        """Whether there is room for `cost` on every step, beside the vitals and the statistics."""
        return cost < 0.3 * self._allowance and self._plain_cost < 0.85 * self._allowance
