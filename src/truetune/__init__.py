"""Fine-tune language models fast, on a loss that is proved right."""

from truetune.api import check, show, train
from truetune.findings import Finding, Stopped, TruetuneError, UsageError
from truetune.options import Options
from truetune.progress import Report, Run

__all__ = [
    "Finding",
    "Options",
    "Report",
    "Run",
    "Stopped",
    "TruetuneError",
    "UsageError",
    "check",
    "show",
    "train",
]
