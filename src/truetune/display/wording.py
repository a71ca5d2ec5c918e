"""Figures, choices and evidence in words, the same in a terminal and on a page."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from truetune.findings import Finding
from truetune.progress import Choice

# Control codes but tab and newline; line separators; changes of direction; lone surrogates.
UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
MOST_ITEMS = 12
ODDITIES = {
    "overlong": ("overlong row", "overlong rows"),
    "duplicates": ("duplicate", "duplicates"),
    "empty_answers": ("empty answer", "empty answers"),
    "eval_overlap": ("row also in evaluation", "rows also in evaluation"),
}


def printable(text: str) -> str:
    """Spell out, as in \\x1b, each character that would act on a display and not show on it."""
    return UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def duration(seconds: float) -> str:
    minutes, second = divmod(math.ceil(seconds), 60)
    hours, minute = divmod(minutes, 60)
    if hours:
        return f"{hours}h {minute:02}m"
    return f"{minute}m {second:02}s" if minute else f"{second}s"


def loss(number: float) -> str:
    """A small loss keeps its digits, so that only zero looks like zero."""
    return f"{number:.4f}" if number == 0 or 1e-3 <= abs(number) < 1e4 else f"{number:.2e}"


def value(item: Any, most: int = MOST_ITEMS) -> str:
    """Any value of a choice or of evidence. A list is cut short after `most` items."""
    match item:
        case None:
            return "none"
        case bool():
            return "yes" if item else "no"
        case int():
            return f"{item:,}"
        case float():
            return f"{item:,.0f}" if 1e3 <= abs(item) < 1e9 else f"{item:.4g}"
        case Mapping():
            return _listed([f"{key}={value(each)}" for key, each in item.items()], most)
        case list() | tuple():  # a thousands mark would read as a separator
            return _listed([str(each) if type(each) is int else value(each) for each in item], most)
    return str(item)


def _listed(items: list[str], most: int = MOST_ITEMS) -> str:
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more if items else "none"


def choice(made: Choice) -> tuple[str, str, str]:
    """Name, value and reason. An option's name is spelled as its flag is."""
    return made.name.replace("_", "-"), value(made.value), made.why


def evidence(finding: Finding) -> str:
    facts = finding.evidence.items()
    return "; ".join(f"{name.replace('_', ' ')}: {value(fact)}" for name, fact in facts)


def tally(findings: Iterable[Finding]) -> str:
    counts = Counter(finding.severity for finding in findings)
    parts = [counted(counts[kind], kind) for kind in ("error", "warning", "note") if counts[kind]]
    return ", ".join(parts) or "no findings"


def figures(data: Mapping[str, Any]) -> dict[str, str]:
    """`Report.data` as labelled lines. A job that stopped early has only some of the figures."""
    lines = {}
    if "rows" in data:
        lines["rows"] = f"{data['rows']:,} to train on, {data.get('eval_rows', 0):,} to evaluate on"
    if tokens := data.get("tokens"):
        lines["tokens"] = f"{tokens:,} in {counted(data['sequences'], 'sequence')}"
        lines["targets"] = f"{data['targets']:,} ({_share(data['targets'] / tokens)} of the tokens)"
    if lengths := data.get("lengths"):
        lines["lengths"] = ", ".join(f"{name} {length:,.0f}" for name, length in lengths.items())
    if classes := data.get("classes"):
        commonest = Counter(classes).most_common()
        lines["classes"] = _listed([f"{label} ({count:,})" for label, count in commonest])
    if odd := [counted(data[key], *nouns) for key, nouns in ODDITIES.items() if data.get(key)]:
        lines["of note"] = ", ".join(odd)
    if (share := data.get("shared_share")) is not None:
        lines["sharing"] = f"saves {_share(share)} of the tokens"
    return lines


def _share(share: float) -> str:
    return f"{share:.1%}"


def evaluation(losses: Mapping[int, float]) -> str:
    """From the base model's loss to the last one taken."""
    if not losses:
        return "not measured"
    first, last = min(losses), max(losses)
    if first == last:
        return f"{loss(losses[last])} {moment(last)}"
    return f"{loss(losses[first])} {moment(first)}, {loss(losses[last])} {moment(last)}"


def moment(step: int) -> str:
    return f"after {counted(step, 'step')}" if step else "before training"
