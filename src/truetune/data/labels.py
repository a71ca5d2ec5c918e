"""A classifier's classes, from the labels that its training rows have."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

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
    return Labelled(said.get("system", ""), said["user"], example.label or "")


def meaning(label: str) -> str:
    """Equal for spellings of one class. Tables write 1 as 1.0, and true as TRUE."""
    if whole := _WHOLE.fullmatch(label):
        return whole[1]
    return label.lower() if label.lower() in ("true", "false") else label


def find_classes(labels: Iterable[str], name: str, known: list[str], *, asked: bool) -> list[str]:
    """In the order of the model's outputs: numbers by value, words by the alphabet.

    A model that is a classifier already keeps its `known` classes, if the rows have no other.
    """
    counts = Counter(labels)
    usual_spellings = {meaning(label): label for label, _ in reversed(counts.most_common())}
    classes, rows = sorted(usual_spellings.values(), key=meaning), counts.total()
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
    return known if usual_spellings.keys() <= set(map(meaning, known)) else classes


def saved_labels(model: str) -> list[str]:
    """Of a model, an adapter or a run. None unless it is a classifier."""
    from transformers import PreTrainedConfig

    in_run = Path(model, "model")
    try:
        config = PreTrainedConfig.get_config_dict(str(in_run) if in_run.is_dir() else model)[0]
    except (OSError, ValueError):  # an adapter need not have a config
        return []
    names = config.get("id2label") or {}
    return [str(names[index]) for index in sorted(names, key=int)]


def listed(labels: Sequence[str]) -> str:
    return ", ".join(repr(label[:40]) for label in labels[:5]) + ", ..." * (len(labels) > 5)


def _is_number(label: str) -> bool:
    try:
        return math.isfinite(float(label))
    except ValueError:
        return False
