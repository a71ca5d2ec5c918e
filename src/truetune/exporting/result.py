"""What an export hands back."""

import math
from dataclasses import dataclass, field
from pathlib import Path

from truetune.progress import Report


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The export beside the trained model, both computed in float32."""

    predictions: int
    """How many next tokens, or labels, were compared."""
    same: int
    """How many of them have the same first choice."""
    divergence: float
    """The mean KL divergence from the trained model, in nats."""
    untrained_divergence: float | None
    """The same for the model before training. None if its weights are no longer at hand."""

    @property
    def share(self) -> float | None:
        """The export's error as a share of the change that training made."""
        if not self.untrained_divergence:
            return None
        return math.sqrt(self.divergence / self.untrained_divergence)  # KL is a squared distance

    def __str__(self) -> str:
        said = (
            f"the same first choice in {self.same:,} of {self.predictions:,} predictions, and a "
            f"KL divergence of {self.divergence:.1e}"
        )
        if self.share is None:
            return said
        return f"{said}; its error is {self.share:.1%} of what training changed"


@dataclass(kw_only=True)
class Export(Report):
    path: Path
    """The model's folder, or the GGUF file."""
    dtype: str
    comparison: Comparison
    commands: dict[str, str] = field(default_factory=dict)
    """Shell commands that serve it, by the program that they start."""
    url: str | None = None
    """Its address on the Hub, if it was pushed."""
