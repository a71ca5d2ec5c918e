"""How far training has come. Recording a step is cheap; the sums wait until someone looks."""

from collections import deque

from truetune.display import wording
from truetune.progress import StepMetrics

RECENT_STEPS = 50


class Meter:
    def __init__(self, steps: int, done: int) -> None:
        self.steps = steps
        self.done = done
        self._skipped = 0
        self._first_step = done + 1
        self._recent: deque[StepMetrics] = deque(maxlen=RECENT_STEPS)

    def record(self, metrics: StepMetrics) -> None:
        self.done = metrics.step
        self._skipped += metrics.skipped
        self._recent.append(metrics)

    def __str__(self) -> str:
        parts = [f"step {self.done:,}/{self.steps:,}"]
        if recent := list(self._recent):  # a copy, since the bar is drawn from another thread
            parts.append(f"loss {wording.loss(recent[-1].loss)}")
        if self._skipped:
            parts.append(f"{self._skipped:,} skipped")
        # The first step pays for warming up, and says little of the others.
        timed = [each for each in recent if each.step != self._first_step] or recent
        if seconds := sum(each.seconds for each in timed):
            parts.append(f"{sum(each.tokens for each in timed) / seconds:,.0f} tokens/s")
            if left := self.steps - self.done:
                parts.append(f"{wording.duration(left * seconds / len(timed))} left")
        return "  ".join(parts)
