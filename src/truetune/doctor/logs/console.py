"""Columns in console output, among progress bars, colours and other libraries' messages.

With each run of digits made one 0, a long log has few different lines. Each such shape is searched
once, and the numbers of all its lines are then cut out at the same places.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from truetune.doctor.logs.table import (
    LOSSES,
    NOTHING,
    Series,
    Table,
    joined,
    role_of,
    rows_by,
)

NUMBER = r"[-+]?(?:(?:\d++\.?\d*+|\.\d++)(?:e[-+]?\d+)?|nan\b|inf(?:inity)?\b)"
QUALIFIER = r"(?:train|training|eval|evaluation|val|valid|validation|test|lm|avg|average|global)"
NAME = rf"(?:{QUALIFIER} ){{0,2}}(?:learning rate|grad norm|loss scale|loss train|[a-z][\w/]*+)"
PAIR = re.compile(
    rf"(?<![\w/])({NAME})"
    rf"""["']?(?:\s*+[:=]\s*+|\s++)["'\[]?(?:tensor\(|array\(|np\.float\d+\()?({NUMBER})""",
)
COLOUR = re.compile(rb"\x1b\[[0-9;?]*[a-z]")
BAR = re.compile(r"\| *+(\d++)/(\d++) \[")
EPOCH = re.compile(r"\W*+epoch:? \[?(\d+)")
KERAS_BAR = re.compile(r"\W*+(\d++)/(?:\d+|unknown) .*- loss: ")
TITLE = re.compile(rf"(?:{QUALIFIER} )?\S+")
CELL = re.compile(rf"no log|{NUMBER}")
OVERFLOW = re.compile(rf"overflow!.{{0,200}}loss scale: ({NUMBER})")
EVALUATING = re.compile(r"\W*+(?:val|eval|test|sanity)")
LINE_END = re.compile(r"\n|\r(?!\n)")
BLOCK = 2**20
"""Characters at a time. The arrays that outline them take ten times as many bytes."""
PLAIN = bytes(range(128)).lower().replace(b"\r", b"\n") + b" " * 128
ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
PARTS_OF_AN_EPOCH = 20
MANY_EPOCHS = 10
BAR_AFTER, BAR_BEFORE = 2, 4
"""Lines within which a bar is taken to be the one that a message interrupted."""

Spans = dict[str, tuple[int, int]]


def table(text: str) -> Table:
    parts: dict[str, list[Series]] = defaultdict(list)
    layouts, above = _Layouts(), 0
    for block in _blocks(text):
        for name, series in _columns(block, layouts):
            parts[name].append(Series(series.at + above, series.values))
        above += block.count(b"\n")
    found = {name: joined(each) for name, each in parts.items()}
    rows = joined(each for name, each in found.items() if role_of(name) in LOSSES).at
    _place(found, rows[np.diff(rows, prepend=-1) > 0])
    return _keras(found) if "keras_batch" in found and "loss" in found else found


class _Layouts(dict[str, Spans]):
    """By shape. Each is searched as it first occurs, so a table's head precedes its rows."""

    titles: Sequence[str] = ()

    def __missing__(self, shape: str) -> Spans:
        if head := _titles(shape):
            self.titles = head
        self[shape] = {} if head else _cells(shape, self.titles) or _named(shape)
        return self[shape]


def _blocks(text: str) -> Iterator[bytes]:
    """Whole lines in lower-case ASCII, without colours, each redrawing of a bar on its own."""
    start = 0
    while start < len(text):
        end = found.end() if (found := LINE_END.search(text, start + BLOCK)) else len(text)
        plain = text[start:end].encode(errors="replace").replace(b"\r\n", b"\n").translate(PLAIN)
        yield re.sub(b"\b\b*", b"\n", COLOUR.sub(b"", plain))
        start = end


def _columns(plain: bytes, layouts: _Layouts) -> Iterator[tuple[str, Series]]:
    outline, in_plain = _outline(plain)
    starts = np.append(0, np.flatnonzero(np.frombuffer(outline, np.uint8) == ord("\n")) + 1)
    parts: dict[str, list[tuple[list[int], tuple[int, int]]]] = defaultdict(list)
    for shape, lines in rows_by(outline.decode().split("\n")).items():
        for name, span in layouts[shape].items():
            parts[name].append((lines, span))
    for name, each in parts.items():
        at = np.array([line for lines, _ in each for line in lines])
        within = np.repeat([span for _, span in each], [len(lines) for lines, _ in each], 0)
        firsts, lasts = in_plain(starts[at] + within.T).tolist()
        cells = [plain[first:last] for first, last in zip(firsts, lasts, strict=True)]
        yield name, Series(at, np.fromiter(map(float, cells), float, len(cells)))


def _outline(plain: bytes) -> tuple[bytes, Callable[[np.ndarray], np.ndarray]]:
    """The text with one 0 for each run of digits, and the way back from places in it."""
    codes = np.frombuffer(b" " + plain.translate(ZEROS) + b" ", np.uint8)
    digits = codes == ord("0")
    kept = ~(digits[1:] & digits[:-1])
    firsts, lasts = (np.flatnonzero(kept[1:] != kept[:-1]) + 1).reshape(-1, 2).T
    dropped = np.append(0, np.cumsum(lasts - firsts))
    after = lasts - dropped[1:]
    outline = codes[1:][kept][:-1].tobytes()
    return outline, lambda places: places + dropped[np.searchsorted(after, places, "right")]


def _titles(shape: str) -> list[str]:
    """Of a table, as the Trainer shows in a notebook or writes into a model card."""
    if "loss" not in shape or ":" in shape or "=" in shape or PAIR.search(shape):
        return []
    parted = "|" in shape or "\t" in shape
    titles = re.split(r"[|\t]", shape.strip("| \t")) if parted else TITLE.findall(shape)
    roles = {role_of(title) for title in titles}
    is_head = roles & LOSSES and roles & {"step", "epoch"}
    return [title.strip() for title in titles] if is_head else []


def _cells(shape: str, titles: Sequence[str]) -> Spans:
    """A row has a number, or "No log", under each of the titles that count."""
    if not titles:
        return {}
    cells = re.finditer(r"no log|\{[^{}]*\}|[^\s|,]+", shape)
    wanted = [(title, cell) for title, cell in zip(titles, cells, strict=False) if role_of(title)]
    if len(wanted) < 2 or not all(CELL.fullmatch(cell[0]) for _, cell in wanted):
        return {}
    return {title: cell.span() for title, cell in wanted if cell[0] != "no log"}


def _named(shape: str) -> Spans:
    if "overflow!" in shape:
        return {"loss_scale": scale.span(1)} if (scale := OVERFLOW.search(shape)) else {}
    pairs = PAIR.finditer(shape) if "loss" in shape else ()
    spans = {pair[1]: pair.span(2) for pair in pairs if role_of(pair[1])}
    if not any("loss" in name for name in spans):
        spans = {"heading": heading.span(1)} if (heading := EPOCH.match(shape)) else {}
    elif batch := KERAS_BAR.match(shape):
        spans["keras_batch"] = batch.span(1)
    elif "loss" in spans and EVALUATING.match(shape):
        spans["eval_loss"] = spans.pop("loss")
    if bar := BAR.search(shape):
        spans |= {"any_bar": bar.span(1), "any_total": bar.span(2)}
    return spans


def _place(found: Table, rows: np.ndarray) -> None:
    """Gives the rows with a loss the epoch of their heading, and the count of their bar.

    tqdm draws a bar afresh after a message, so the one after is exact and the one before may lag.
    """
    if headings := found.pop("heading", None):
        above = np.searchsorted(headings.at, rows) - 1
        inherited = Series(rows, headings.values[above])[above >= 0]
        own = found.get("epoch", NOTHING)
        found["epoch"] = joined([own, inherited[np.isnan(own.on(inherited.at))]])
    if bars := found.pop("any_bar", None):
        after = np.minimum(np.searchsorted(bars.at, rows), len(bars) - 1)
        nearest = np.where(bars.at[after] - rows <= BAR_AFTER, after, np.maximum(after - 1, 0))
        near = ((gap := bars.at[nearest] - rows) >= -BAR_BEFORE) & (gap <= BAR_AFTER)
        found["bar"] = Series(rows, bars.values[nearest])[near]
        found["max_steps"] = Series(rows, found.pop("any_total").values[nearest])[near]


def _keras(found: Table) -> Table:
    """Keras prints each epoch's running mean. In a run of few epochs, the mean is undone."""
    batches = found["keras_batch"].finite()
    epochs = np.nan_to_num(found.get("epoch", NOTHING).on(batches.at))
    ends = np.flatnonzero(np.append(epochs[1:] != epochs[:-1], len(batches) > 0))
    closing = Series(batches.at[ends], ends)
    kept = {name: each[~np.isnan(closing.on(each.at))] for name, each in found.items()}
    if len(ends) >= MANY_EPOCHS:
        return kept
    bars = [batches[start + 1 : end + 1] for start, end in pairwise([-1, *ends])]
    if all(len({*epoch.values}) <= 2 for epoch in bars):
        return kept
    points, done = [], 0
    for epoch in bars:
        counts = list(map(int, epoch.values))
        means = dict(zip(counts, found["loss"].on(epoch.at).tolist(), strict=True))
        last = max(means)
        # The mean has four decimals, which give a stretch's loss but not a single step's.
        parts = {-(-count * PARTS_OF_AN_EPOCH // last): count for count in sorted(means) if count}
        rows = dict(zip(counts, epoch.at.tolist(), strict=True))
        for start, end in pairwise([0, *parts.values()]):
            total = end * means[end] - start * means.get(start, 0)
            points.append((rows[end], done + end, max(total, 0.0) / (end - start)))
        done += last
    at, steps, losses = np.array(sorted(points), float).T
    return kept | {"step": Series(at, steps), "loss": Series(at, losses)}
