"""A classifier's classes, from the labels that its training rows have."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from truetune.data.examples import BadRow, Chat, Example, Labelled
from truetune.findings import UsageError

FEW = 20
"""Up to this many different labels are taken for classes, such as ratings in half stars."""
_WHOLE = re.compile(r"(-?\d+)\.0*")
_LIST = re.compile(r'\[\s*(["\'\d].*)?\]', re.DOTALL)
_AS_ANSWER = "To train the label as the answer of a chat, give --task chat."


def labelled(example: Example) -> Labelled:
    """With no label if the row has none, as in `predict`."""
    if not isinstance(example, Chat):
        raise BadRow("is not a text with a label")
    said = {message.role: message.content for message in example.messages}
    if "user" not in said:
        raise BadRow("has no text to classify")
    return Labelled(said.get("system", ""), said["user"], _class_name(example.label or ""))


def _class_name(label: str) -> str:
    """Tables write 1 as 1.0 in a column that has a gap, and true as True or TRUE."""
    if whole := _WHOLE.fullmatch(label):
        return whole[1]
    return label.lower() if label.lower() in ("true", "false") else label


def find_classes(labels: Iterable[str], name: str, *, asked: bool) -> list[str]:
    """In the order of the model's outputs: numbers by value, words by the alphabet."""
    counts = Counter(labels)
    classes, rows = sorted(counts), counts.total()
    if numeric := all(map(_is_number, classes)):
        classes.sort(key=float)
    found = f"{name} has {len(classes):,} different labels in {rows:,} rows ({listed(classes)})"
    seldom_repeated = 2 * len(classes) > rows
    if any(map(_LIST.fullmatch, classes)):
        raise UsageError(
            f"{found}. They are lists, and a classifier gives a row one label. Keep one for each "
            f"row. {_AS_ANSWER}"
        )
    if len(classes) == 1:
        raise UsageError(
            f"Every row of {name} has the label {listed(classes)}, and a classifier needs at least "
            "two classes. Add rows of another, or name the right column with --columns label=NAME."
        )
    fractions = numeric and not all(float(label).is_integer() for label in classes)
    if fractions and (len(classes) > FEW or seldom_repeated):
        raise UsageError(
            f"{found}. They look like a regression's target, and truetune trains classes. Round "
            f"them into a few bands. {_AS_ANSWER}"
        )
    if len(classes) > FEW and seldom_repeated and not asked:
        kind = "a regression's target" if numeric else "free text"
        raise UsageError(
            f"{found}. They look more like {kind} than like classes. If they are classes, give "
            f"--task classify. {_AS_ANSWER}"
        )
    return classes


def listed(labels: Sequence[str]) -> str:
    return ", ".join(repr(label[:40]) for label in labels[:5]) + ", ..." * (len(labels) > 5)


def _is_number(label: str) -> bool:
    try:
        return math.isfinite(float(label))
    except ValueError:
        return False
