"""Fine-tune language models fast, on a loss that is proved right."""

from truetune.api import check, evaluate, explain, export, load, show, train, watch
from truetune.exporting.result import Export
from truetune.findings import Finding, Stopped, TruetuneError, UsageError
from truetune.options import Options
from truetune.progress import Explanation, Report, Run

__all__ = [
    "Explanation",
    "Export",
    "Finding",
    "Options",
    "Report",
    "Run",
    "Stopped",
    "TruetuneError",
    "UsageError",
    "check",
    "evaluate",
    "explain",
    "export",
    "load",
    "show",
    "train",
    "watch",
]
