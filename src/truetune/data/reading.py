"""A source's records as numbered examples, with the place that each came from."""

from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

from truetune.data.columns import UnclearShape, advice, by_values, recognise
from truetune.data.examples import BadRow, Chat, Example, Message, Text
from truetune.data.messages import is_conversation, is_missing
from truetune.data.records import Record, Title, Unread
from truetune.data.shapes import Fields, Shape
from truetune.data.sources import Part, Source
from truetune.findings import UsageError
from truetune.options import Options

SAMPLE = 200
_FAMILIES = {"messages": "a chat", "pairs": "a chat", "labels": "a chat"}


@dataclass
class Places:
    """Where each row is, by its number from 1."""

    parts: list[str] = field(default_factory=list)
    """Such as "train.jsonl line"."""
    firsts: list[int] = field(default_factory=list)
    """The number of each part's first row."""
    positions: Any = field(default_factory=lambda: array("q"))

    def where(self, number: int) -> str:
        if not 1 <= number <= len(self.positions):
            return f"row {number}"
        return f"{self.parts[bisect_right(self.firsts, number) - 1]} {self.positions[number - 1]}"


class Reader:
    """Numbers rows on from one source to the next, so that a number names one row of a job."""

    _recognise = staticmethod(recognise)

    def __init__(self, options: Options) -> None:
        self.options = options
        self.places = Places()
        self.shapes: list[Shape] = []
        self.unused: set[str] = set()
        """Columns that play no role."""
        self.titles: list[str] = []
        self.unread: list[str] = []

    def examples(self, source: Source) -> Iterator[tuple[int, Example | BadRow]]:
        """Every row that is not blank, in order, as an example or as what is wrong with it."""
        before = len(self.places.positions)
        for part in source.parts:
            self.places.parts.append(f"{part.name} {part.unit}")
            self.places.firsts.append(len(self.places.positions) + 1)
            for position, example in self._read(part):
                self.places.positions.append(position)
                yield len(self.places.positions), example
        if len(self.places.positions) == before:
            raise UsageError(f"There are no rows in {source.name}: it is empty.")

    def _read(self, part: Part) -> Iterator[tuple[int, Example | BadRow]]:
        given = self.options.columns or {}
        wanted = {name for names in given.values() for name in (names, *names.split("+"))}
        records = _rows(self._without_remarks(part, wanted))
        sample = list(islice(records, SAMPLE))
        rows = [value for _, value in sample if isinstance(value, dict)]
        given = given or (by_values(rows) if rows else {})
        shapes = self._first_shapes(part, rows, given)
        for position, row in chain(sample, records):
            try:
                if isinstance(row, BadRow):
                    raise row
                if isinstance(row, Text):
                    self._note(Shape("text", {}), ())
                    yield position, row
                    continue
                keys = tuple(row)
                if keys not in shapes:
                    shapes[keys] = self._later_shape(keys, given)
                yield position, self._with_system(shapes[keys].example(row))
            except BadRow as problem:
                yield position, problem

    def _without_remarks(self, part: Part, wanted: set[str]) -> Iterator[Record]:
        for record in part.read(wanted):
            if isinstance(record.value, Title):
                self.titles.append(
                    f"{part.name} {part.unit} {record.position} {record.value!r:.60}"
                )
            elif isinstance(record.value, Unread):
                self.unread.append(str(record.value))
            else:
                yield record

    def _first_shapes(
        self, part: Part, rows: list[dict[str, Any]], given: Mapping[str, str]
    ) -> dict[tuple[str, ...], Shape]:
        """The commonest set of columns that makes sense decides what the rows are."""
        problems = []
        for keys, _ in Counter(map(tuple, rows)).most_common():
            try:
                shape = self._recognise(keys, given, self.options.task)
            except UnclearShape as unclear:
                row = next(row for row in rows if tuple(row) == keys)
                table = not part.name.endswith((".json", ".jsonl", "the data"))
                problems.append(advice(part.name, row, unclear, self.options.task, table=table))
            else:
                try:
                    return {keys: self._note(shape, keys)}
                except BadRow as problem:
                    raise UsageError(f"{part.name} {problem}. Train on them apart.") from None
        if problems:
            raise UsageError(problems[0])
        return {}

    def _later_shape(self, keys: tuple[str, ...], given: Mapping[str, str]) -> Shape:
        """A row may leave out a column that only adds to its prompt."""
        present = {
            role: "+".join(name for name in names.split("+") if name in keys) or names
            for role, names in given.items()
            if role != "system" or names in keys
        }
        try:
            return self._note(self._recognise(keys, present, self.options.task), keys)
        except UnclearShape:
            usual = (
                [name for names in self.shapes[0].roles.values() for name in names]
                if self.shapes
                else []
            )
            lacking = [name for name in usual if name not in keys]
            raise BadRow(f"lacks {lacking or 'known columns'}; it has {list(keys)[:10]}") from None

    def _note(self, shape: Shape, keys: tuple[str, ...]) -> Shape:
        if shape not in self.shapes:
            kinds = [_FAMILIES.get(s.kind, s.kind) for s in (*self.shapes[:1], shape)]
            if kinds[0] != kinds[-1]:
                raise BadRow(f"holds {kinds[-1]}, where each row before holds {kinds[0]}")
            self.shapes.append(shape)
        self.unused.update(set(keys) - shape.used)
        return shape

    def _with_system(self, example: Example) -> Example:
        system = self.options.system
        if system and isinstance(example, Chat) and example.messages[0].role != "system":
            example.messages.insert(0, Message("system", system))
        return example


def _rows(records: Iterator[Record]) -> Iterator[Record]:
    """Each value as a dict of columns, a `Text` or a `BadRow`. Blank rows are left out."""
    for record in records:
        position, value = record
        if isinstance(value, Mapping):
            if type(value) is not dict or not all(type(key) is str for key in value):
                value = {str(key): item for key, item in value.items()}
            if "paragraphs" in value or "qas" in value:
                yield from (Record(position, row) for row in _questions(value))
            elif not all(map(_is_blank, value.values())):
                yield Record(position, value)
        elif isinstance(value, Text | BadRow):
            yield record
        elif _is_blank(value):
            continue
        elif isinstance(value, str):
            yield Record(position, {"text": value})
        elif is_conversation(value):
            yield Record(position, {"messages": value})
        elif isinstance(value, list | tuple):
            yield Record(position, {str(n): cell for n, cell in enumerate(value, 1)})
        else:
            yield Record(position, BadRow(f"is {value!r:.40}, not an object with named fields"))


def _is_blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else is_missing(value)


def _questions(row: Fields) -> Iterator[Fields]:
    """SQuAD's form: articles hold paragraphs, and paragraphs hold questions."""
    for key in ("paragraphs", "qas"):
        inner = row.get(key)
        if isinstance(inner, list) and inner and all(isinstance(item, dict) for item in inner):
            outer = {name: value for name, value in row.items() if name != key}
            for item in inner:
                yield from _questions(outer | item)
            return
    yield dict(row)
