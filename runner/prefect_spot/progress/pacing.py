"""When a task saves, and when it leaves its node. Times are on the caller's monotonic clock."""

import math
from dataclasses import dataclass

_FIRST_SAVE_AFTER = 1.0  # the first save shows what one costs
_WORK_PER_SAVE = 50  # keeps saves under 2% of the run
_WORK_PER_SAVE_ON_NOTICE = 4


@dataclass
class Pacer:
    notice: float | None  # how long a notice is; None on an on-demand node
    time_between_losses: float
    saved_at: float
    every: float | None = None
    save_time: float | None = None
    item_time: float = 0
    node_ends_at: float | None = None
    asked_to_leave: bool = False

    def note_item(self, seconds: float) -> None:
        self.item_time = max(seconds, 0.9 * self.item_time)

    def note_save(self, started_at: float, now: float) -> None:
        self.save_time = now - started_at
        self.saved_at = now

    def must_leave(self, now: float) -> bool:
        """True also when the node would end before the next item could be saved."""
        if self.asked_to_leave or self.node_ends_at is None:
            return self.asked_to_leave
        margin = min(3.0, 0.15 * (self.notice or 0)) + 0.1
        return self.node_ends_at - now < self._next_save_in() + margin

    def is_due(self, now: float) -> bool:
        too_slow_for_a_notice = self.notice is not None and self._next_save_in() > self.notice / 2
        return too_slow_for_a_notice or self.must_leave(now) or now - self.saved_at >= self.interval()

    def interval(self) -> float:
        cost = self.save_time or 0
        if self.node_ends_at is not None:  # a notice is best effort: the end may come early
            return min(_WORK_PER_SAVE_ON_NOTICE * cost, math.inf if self.every is None else self.every)
        if self.every is not None:
            return self.every
        # Young's interval balances the cost of saves against the work that a loss repeats.
        return max(_FIRST_SAVE_AFTER, math.sqrt(2 * cost * self.time_between_losses), _WORK_PER_SAVE * cost)

    def _next_save_in(self) -> float:
        return 1.5 * (self.item_time + (self.save_time or 0))
