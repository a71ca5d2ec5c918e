"""Which finding comes first, and which only echo another."""

from collections.abc import Sequence
from dataclasses import replace

from truetune.findings import Finding

_SHAPE = ("loss-flat", "loss-zero", "loss-spikes")
_CURVE = (*_SHAPE, "loss-not-finite", "overfitting")
_STALL = ("loss-flat", "updates-lost", "schedule-wrong")
_BLOWN = (*_CURVE, "steps-skipped", "weights-not-updated", "no-gradient", "updates-lost")
_ROWS = (
    "answer-masked",
    "answer-truncated",
    "duplicate-rows",
    "loss-on-padding",
    "loss-on-prompt",
    "no-targets",
    "stop-token-untrained",
)
ECHOES: dict[str, tuple[str, ...]] = {
    "labels-missing": ("no-gradient", "weights-not-updated"),
    "labels-shape": (*_CURVE, "loss-mismatch", "labels-misaligned", "no-targets"),
    "token-untrained": ("labels-shape",),
    "loss-on-prompt/stand-in": ("loss-on-padding", "loss-zero"),
    "answer-empty": ("duplicate-rows", "loss-zero"),
    "tokens-hidden": (*_ROWS, *_CURVE, "no-gradient", "attention-leak", "pooling-position"),
    "positions-wrong": (*_ROWS, "attention-leak", "loss-flat"),
    "labels-misaligned": (
        *_CURVE,
        "stop-token-untrained",
        "loss-on-padding",
        "loss-on-prompt",
        "answer-truncated",
        "answer-masked",
        "loss-mismatch",
        "no-targets",
    ),
    "answer-masked": ("stop-token-untrained", "loss-on-padding", "loss-on-prompt", "no-targets"),
    "answer-truncated": ("no-targets", "duplicate-rows", "eval-overlaps-train", *_CURVE),
    "no-targets": (*_BLOWN, "stop-token-untrained"),
    "half-precision-weights": (*_BLOWN, "activation-overflow"),
    "precision-conflict": (),
    "activation-overflow": _BLOWN,
    "resume-incomplete": ("schedule-wrong", "loss-spikes"),
    "gradient-mismatch": (*_SHAPE, "weights-not-updated", "updates-lost", "no-gradient"),
    "no-gradient": ("loss-flat", "weights-not-updated", "dropout-wrong"),
    "optimizer-setting": (*_CURVE, "learning-rate-too-high", "updates-lost", "activation-overflow"),
    "weights-not-updated": _STALL,
    "optimizer-state-lost": ("schedule-wrong", "loss-flat"),
    "loss-on-padding": ("loss-zero",),
    "pooling-position": ("attention-leak", "loss-flat"),
    "attention-leak": ("loss-zero",),
    "learning-rate-too-high": (*_BLOWN, "data-not-shuffled"),
    "loss-mismatch": _SHAPE,
    "dropout-wrong": ("loss-flat",),
    "classes-unbalanced": ("loss-zero",),
    "steps-skipped": (*_STALL, "loss-not-finite"),
    "schedule-wrong": ("loss-flat", "loss-spikes", "updates-lost"),
    "updates-lost": ("loss-flat",),
    "duplicate-rows": ("loss-zero", "overfitting"),
    "data-not-shuffled": ("loss-spikes", "loss-flat"),
}
"""By code or "code/kind", the further upstream first: what it brings about, which goes unsaid."""
_SEVERITIES = ("error", "warning", "note")


def ranked(findings: Sequence[Finding]) -> list[Finding]:
    """Without echoes, the gravest first. Symptoms come after every cause."""
    echoes: set[str] = set()
    errors = {finding.code for finding in findings if finding.severity == "error"}
    # What is wrong with the evaluation's rows brings nothing about in training.
    alarms = [f for f in findings if f.severity != "note" and f.evidence.get("kind") != "held out"]
    causes = {f.code for f in alarms} | {f"{f.code}/{f.evidence.get('kind')}" for f in alarms}
    for cause, follows in ECHOES.items():
        if (code := cause.partition("/")[0]) not in echoes and cause in causes:
            if errors.intersection(follows) - echoes:  # a cause is as grave as what it brings about
                findings = [replace(f, severity="error") if f.code == code else f for f in findings]
            echoes.update(follows)
    places = {code: place for place, code in enumerate(ECHOES)}

    def rank(finding: Finding) -> tuple[bool, bool, int, int]:
        severity = _SEVERITIES.index(finding.severity)
        place = places.get(finding.code, len(places))
        return finding.severity == "note", finding.code in _CURVE, severity, place

    # What the run's own log conceals is news, whatever caused it.
    kept = (f for f in findings if f.code not in echoes or f.evidence.get("kind") == "hidden")
    return sorted((f for f in kept if f.severity != "note" or f.code not in causes), key=rank)
