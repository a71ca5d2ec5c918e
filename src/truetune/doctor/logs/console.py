"""Entries in console output, among progress bars, colours and other libraries' messages."""

import re
from collections.abc import Iterator
from itertools import groupby, pairwise

from truetune.doctor.logs.history import Entry, role_of

NUMBER = r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan\b|inf(?:inity)?\b)"
QUALIFIER = r"(?:train|training|eval|evaluation|val|valid|validation|test|lm|avg|average|global)"
PAIR = re.compile(
    rf"(?<![\w/])((?:{QUALIFIER} ){{0,2}}(?:learning rate|grad norm|loss scale|[a-z][\w/]*+))"
    rf"""["']?(?:\s*+[:=]\s*+|\s++)["'\[]?(?:tensor\(|array\(|np\.float\d+\()?({NUMBER})""",
)
COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
BAR = re.compile(r"\| *(\d+)/(\d+) \[")
EPOCH = re.compile(r"\W*epoch:? \[?(\d+)")
KERAS_BAR = re.compile(r"\s*(\d+)/(?:\d+|unknown) .*- loss: ")
TABLE_HEAD = re.compile(r"\W*(step|epoch)\W+training loss(\W+validation loss)?")
CELL = re.compile(rf"no log|{NUMBER}")
OVERFLOW = re.compile(rf"overflow!.*loss scale: ({NUMBER})")
EVALUATING = re.compile(r"\W*(?:val|eval|test|sanity)")
PARTS_OF_AN_EPOCH = 20
MANY_EPOCHS = 10


def entries(text: str) -> list[Entry]:
    lines = COLOUR.sub("", text.lower()).replace("\b", "\n").splitlines()
    found = list(_scan(lines))
    return list(_keras(found)) if any("keras_batch" in entry for entry in found) else found


def _scan(lines: list[str]) -> Iterator[Entry]:
    epoch: dict[str, str] = {}
    columns: list[str] = []
    for index, line in enumerate(lines):
        if head := TABLE_HEAD.match(line):  # the Trainer's table in a notebook
            columns = [head[1], "loss", "eval_loss"][: 3 if head[2] else 2]
        elif columns and re.fullmatch(rf"[\s|,]*\d+(?:[\s|,]+(?:{CELL.pattern}))+[\s|,]*", line):
            yield dict(zip(columns, CELL.findall(line.replace(",", " ")), strict=False))
        elif "overflow!" in line:
            yield from ({"loss_scale": scale} for scale in OVERFLOW.findall(line))
        elif "loss" in line and (pairs := _pairs(line)):
            if batch := KERAS_BAR.match(line):
                pairs["keras_batch"] = batch[1]
            elif "loss" in pairs and EVALUATING.match(line):
                pairs["eval_loss"] = pairs.pop("loss")
            yield {**epoch, **_bar(line, lines[max(index - 4, 0) : index + 3], index), **pairs}
        elif heading := EPOCH.match(line):
            epoch = {"epoch": heading[1]}


def _pairs(line: str) -> dict[str, str]:
    pairs = {name: value for name, value in PAIR.findall(line) if role_of(name)}
    return pairs if any("loss" in name for name in pairs) else {}


def _bar(line: str, near: list[str], index: int) -> dict[str, str]:
    """The count of the line's own bar, or of the one that the line interrupted.

    tqdm draws a bar afresh after a message, so the one after is exact and the one before may lag.
    """
    here = min(index, 4)
    for other in (line, *near[here + 1 :], *reversed(near[:here])):
        if bar := BAR.search(other):
            return {"bar": bar[1], "max_steps": bar[2]}
    return {}


def _keras(found: list[Entry]) -> Iterator[Entry]:
    """Keras prints each epoch's running mean. In a run of few epochs, the mean is undone."""
    bars = (entry for entry in found if "keras_batch" in entry)
    epochs = [list(group) for _, group in groupby(bars, lambda entry: entry.get("epoch"))]
    redrawn = any(len({entry["keras_batch"] for entry in epoch}) > 2 for epoch in epochs)
    if len(epochs) >= MANY_EPOCHS or not redrawn:
        yield from (epoch[-1] for epoch in epochs)
        return
    done = 0
    for epoch in epochs:
        means = {int(entry["keras_batch"]): float(entry["loss"]) for entry in epoch}
        last = max(means)
        # The mean has four decimals, which give a stretch's loss but not a single step's.
        ends = {-(-count * PARTS_OF_AN_EPOCH // last): count for count in sorted(means) if count}
        for start, end in pairwise([0, *ends.values()]):
            total = end * means[end] - start * means.get(start, 0)
            entry = epoch[-1] if end == last else {}
            yield {**entry, "step": done + end, "loss": max(total, 0.0) / (end - start)}
        done += last
