"""Ways to get a cross-entropy wrong, for `Scores.mistakes`. Words complete "The loss ..."."""

from collections.abc import Callable
from typing import Any

SOFTMAX_TWICE = "applies a softmax to what are already probabilities"
SLIPS: dict[str, Callable[[Any, Any], Any]] = {
    SOFTMAX_TWICE: lambda ops, x: ops.log_softmax(ops.softmax(x, -1), -1),
    "takes raw logits for log-probabilities": lambda ops, x: x,
    "takes probabilities for log-probabilities": lambda ops, x: ops.softmax(x, -1),
    "applies a softmax to what a sigmoid has squashed": lambda ops, x: ops.log_softmax(
        ops.sigmoid(x), -1
    ),
}
"""What each takes for the log-probabilities of the logits `x`. `ops` is `torch` or `jax.nn`."""
