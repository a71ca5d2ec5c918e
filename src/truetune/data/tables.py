"""CSV, TSV and xlsx: grids of text cells, in which the header has to be found."""

import csv
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from truetune.data.cells import displayed
from truetune.data.examples import BadRow
from truetune.data.names import KNOWN, normal
from truetune.data.records import MAX_ROW_SIZE, TOO_LARGE, Record, Title, choose_part, unread
from truetune.findings import UsageError

Line = tuple[int, list[str]]
SEPARATORS = ",\t;|"
SAMPLE = 200


def delimited(open_text: Callable[[], TextIO], name: str, wanted: set[str]) -> Iterator[Record]:
    """`wanted` are the columns that the user named."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_SIZE))

    def lines(separator: str, **dialect: Any) -> Iterator[Line]:
        with open_text() as file:
            yield from _lines(file, name, delimiter=separator, **dialect)

    def fit(separator: str) -> tuple[int, int]:
        """How many names the header has that are known, and how many rows are as wide."""
        rows = [cells for _, cells in islice(lines(separator), SAMPLE)]
        header = max(rows[:20], key=lambda cells: _known(cells, wanted), default=[])
        widths = Counter(map(len, rows))
        if names := _known(header, wanted):
            return names, widths[len(header)]
        return 0, max((times for width, times in widths.items() if width > 1), default=0)

    separator = max(SEPARATORS if ".tsv" not in name.lower() else "\t,;|", key=fit)
    # A space after each separator, the header's too, is layout. Otherwise it is the cell's own.
    head = [cell for _, cells in islice(lines(separator), 1) for cell in cells[1:]]
    spaced = bool(head) and all(cell.startswith(" ") for cell in head)
    quoted = separator != "\t" or _is_quoted(
        lines(separator, strict=True), lines(separator, quoting=csv.QUOTE_NONE)
    )
    quoting = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    found = lines(separator, strict=True, quoting=quoting, skipinitialspace=spaced)
    return _records(found, name, wanted)


def _lines(file: TextIO, name: str, **dialect: Any) -> Iterator[Line]:
    texts = iter(lambda: file.readline(MAX_ROW_SIZE + 1), "")
    # Files joined with `cat` keep their byte-order marks.
    reader = csv.reader((text.removeprefix("\ufeff") for text in texts), **dialect)
    start = 1
    try:
        for cells in reader:
            if sum(map(len, cells)) + len(cells) > MAX_ROW_SIZE:
                raise UsageError(f"{name} line {start} {TOO_LARGE}.")
            if any(map(str.strip, cells)):
                yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise UsageError(f"{name} line {start} {TOO_LARGE}, or leaves a quote open.") from None
        raise UsageError(
            f"{name} line {start} has a stray or unclosed quote ({error}). Put the whole cell in "
            'quotes, and write each quote inside it as "".'
        ) from None


def _is_quoted(quoted: Iterator[Line], unquoted: Iterator[Line]) -> bool:
    """Many TSV files know no quoting: there, a quote is text, and would swallow the next rows."""
    try:
        swallows = sum("\n" in cell and "\t" in cell for _, cells in quoted for cell in cells)
    except UsageError:
        return False
    return not swallows or len({len(cells) for _, cells in unquoted}) > 1


def workbook(path: Path, name: str, sheet: str | None, wanted: set[str]) -> Iterator[Record]:
    import openpyxl
    from openpyxl.cell.cell import ERROR_CODES

    with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:

        def lines(title: str) -> Iterator[Line]:
            book[title].reset_dimensions()  # some programs write wrong ones
            for number, row in enumerate(book[title].iter_rows(), 1):
                cells = [displayed(cell) for cell in row]
                if any(map(str.strip, cells)):
                    yield number, cells

        heads = {page.title: list(islice(lines(page.title), 20)) for page in book.worksheets}
        filled = [title for title, head in heads.items() if head]
        named = [t for t in filled if any(_known(cells, wanted) for _, cells in heads[t])]
        title = choose_part(name, "sheet", filled if sheet else named or filled, sheet)
        if sheet is None:
            yield from unread(name, filled, title)
        for number, row in _records(lines(title), name, wanted, ragged=True):
            for column, cell in row.items() if isinstance(row, dict) else ():
                if cell in ERROR_CODES:  # it spoils the row only if its column is used
                    row[column] = BadRow(f"has a formula's error, {cell}, in {column!r}")
            yield Record(number, row)


def _known(cells: Iterable[str], wanted: set[str]) -> int:
    names = {normal(cell) for cell in cells if len(cell) < 100}
    return len(names & (KNOWN | {normal(name) for name in wanted if not name.isdecimal()}))


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _records(
    lines: Iterator[Line], name: str, wanted: set[str], *, ragged: bool = False
) -> Iterator[Record]:
    sample = list(islice(lines, SAMPLE))
    if not sample:
        return
    at = _header_index(sample, wanted)
    if at is None:
        header = [str(n + 1) for n in range(max(len(cells) for _, cells in sample))]
        if not ragged:
            header = header[: Counter(len(cells) for _, cells in sample).most_common(1)[0][0]]
    else:
        header = [cell.strip() or str(n + 1) for n, cell in enumerate(sample[at][1])]
        _check_header(header, f"{name} line {sample[at][0]}", wanted)
        yield from (Record(number, Title(" ".join(cells).strip())) for number, cells in sample[:at])
    width, names = len(header), [] if at is None else _folded(sample[at][1])
    needed = max((n for n, name in enumerate(names, 1) if name), default=width)
    for number, cells in chain(sample[0 if at is None else at + 1 :], lines):
        if len(cells) > width and not ragged and _filled(cells[width:]):
            problem = f"has {len(cells)} cells, not {width}: quote a cell that holds the separator"
            yield Record(number, BadRow(problem))
        elif len(cells) < needed and not ragged:  # which cell it lacks cannot be told
            problem = f"has only {len(cells)} of {width} cells: give an empty one its separator too"
            yield Record(number, BadRow(problem))
        elif not _repeats(names, cells, f"{name} line {number}"):
            padded = cells + [""] * (width - len(cells)) if ragged else cells
            yield Record(number, dict(zip(header, padded, strict=False)))


def _folded(cells: list[str]) -> list[str]:
    return [cell.strip().casefold() for cell in cells]


def _repeats(names: list[str], cells: list[str], place: str) -> bool:
    """Whether the line is the header again, as in files joined with `cat`."""
    if cells[0].strip().casefold() not in names or sorted(again := _folded(cells)) != sorted(names):
        return False
    if again != names:
        raise UsageError(
            f"{place} repeats the header in another order. Save the rows from there on as a file "
            "of their own, and give the folder."
        )
    return True


def _header_index(sample: list[Line], wanted: set[str]) -> int | None:
    """Lines above the header are a title. None if the table has no header."""
    rows = [cells for _, cells in sample]
    usual = Counter(map(_filled, rows)).most_common(1)[0][0]

    def recurs(at: int) -> bool:
        """A name is no value of its own column, as a label is."""
        below = [row for row in rows[at + 1 :] if row != rows[at]]
        return any(
            cell.strip() and sum(row[n : n + 1] == [cell] for row in below) > 1
            for n, cell in enumerate(rows[at])
        )

    names = [_known(cells, wanted) for cells in rows[:20]]
    best = names.index(max(names))
    first = next(at for at, cells in enumerate(rows) if _filled(cells) >= min(usual, 2))
    if names[best] >= min(usual, 2):
        return best
    if any(name.isdecimal() for name in wanted) or recurs(first):
        return None
    return first


def _check_header(header: list[str], place: str, wanted: set[str]) -> None:
    for name, times in Counter(map(normal, header)).items():
        if times > 1 and _known([name], wanted):
            raise UsageError(f"{place} names {times} columns {name!r}. Rename all but one.")
