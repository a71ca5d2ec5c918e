"""One file's records, by the kind of file."""

import gzip
import json
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO
from zipfile import BadZipFile

from truetune.data import json_files, tables
from truetune.data.examples import Text
from truetune.data.messages import is_conversation, without_gaps
from truetune.data.records import Record, RepeatedKey, limited
from truetune.findings import UsageError

JSON = (".jsonl", ".json", ".ndjson")
DELIMITED = (".csv", ".tsv", ".tab")
COLUMNAR = (".parquet", ".arrow")
TABLES = (*JSON, *DELIMITED, *COLUMNAR, ".xlsx")
TEXT = (".txt", ".md", ".text")
TEXT_PIECE = 2**18
"""Characters of a text file that are tokenised together."""


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_file(path: Path, part: str | None, wanted: set[str]) -> Iterator[Record]:
    """`part` is a sheet or a JSON key, and `wanted` are the columns that the user named."""
    try:
        yield from _read(path, part, wanted)
    except UnicodeDecodeError:
        raise UsageError(
            f"{path} line {_first_undecodable_line(path)} is not UTF-8 text. Save the file with "
            'the encoding UTF-8 (in Excel, as "CSV UTF-8" or xlsx).'
        ) from None
    except (OSError, EOFError, zlib.error, BadZipFile, KeyError, ValueError, SyntaxError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UsageError(f"Cannot read {path} as a {suffix(path)} file: {reason}") from None


def _read(path: Path, part: str | None, wanted: set[str]) -> Iterator[Record]:
    kind, name = suffix(path), str(path)
    if part and kind not in (*JSON, ".xlsx"):
        raise UsageError(f"{name} has no sheets or keys. Leave out {':' + part!r}.")
    if kind == ".xlsx":
        yield from tables.workbook(path, name, part, wanted)
    elif kind in COLUMNAR:
        yield from numbered(_columnar(path))
    elif kind in DELIMITED or (kind in TEXT and wanted - {"text"}):
        yield from tables.delimited(lambda: _open(path), name, wanted)
    elif kind in JSON or (kind in TEXT and _starts_with_an_object(path)):
        with _open(path) as file:
            by_line = not part and json_files.is_json_lines(file)
        with _open(path) as file:
            yield from (
                json_files.json_lines(file)
                if by_line
                else json_files.json_document(file, name, part)
            )
    elif kind in TEXT:
        with _open(path) as file:
            yield from _text(file)
    else:
        raise UsageError(
            f"The name of {path} does not say what kind of file it is. Save or rename it as one "
            f"of {', '.join(TABLES + TEXT)}; text formats may end in .gz."
        )


def numbered(values: Iterable[Any]) -> Iterator[Record]:
    return (limited(number, value) for number, value in enumerate(values, 1))


def _open(path: Path, errors: str = "strict") -> TextIO:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, "rt", encoding="utf-8-sig", errors=errors)


def _starts_with_an_object(path: Path) -> bool:
    with _open(path) as file:
        first = next(json_files.json_lines(file), Record(1, None))
    return isinstance(first.value, dict | RepeatedKey)


def _first_undecodable_line(path: Path) -> int:
    with _open(path, errors="replace") as file:
        return next((number for number, line in enumerate(file, 1) if "\ufffd" in line), 1)


def _columnar(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with pa.OSFile(str(path)) as file:
        magic = file.read(6)
        file.seek(0)
        if suffix(path) == ".parquet":
            batches = pq.ParquetFile(file).iter_batches(batch_size=1024)
        elif magic == b"ARROW1":
            table = pa.ipc.open_file(file)
            batches = map(table.get_batch, range(table.num_record_batches))
        else:
            batches = pa.ipc.open_stream(file)
        for batch in batches:
            described = json.loads((batch.schema.metadata or {}).get(b"huggingface", "{}"))
            features = described.get("info", {}).get("features", {}).items()
            classes = {column: kind["names"] for column, kind in features if "names" in kind}
            yield from from_arrow(batch.to_pylist(), classes)


def from_arrow(rows: Iterable[Any], classes: dict[str, list[str]]) -> Iterator[Any]:
    """Undoes how rows are stored: a class as its place in a list of names, or -1 for none, and
    each tool call with the arguments of all the others, as None."""
    for row in rows:
        for column, names in classes.items():
            row[column] = names[row[column]] if row[column] in range(len(names)) else None
        yield {k: without_gaps(cell) if is_conversation(cell) else cell for k, cell in row.items()}


def _text(file: TextIO) -> Iterator[Record]:
    """The file is one document. It comes in pieces that end with a line, to bound the memory."""
    pieces = iter(lambda: file.read(TEXT_PIECE) + file.readline(TEXT_PIECE), "")
    line, piece, resumes = 1, next(pieces, ""), False
    if "\0" in piece:
        raise ValueError("it holds NUL bytes. Save it with the encoding UTF-8.")
    for following in pieces:
        yield Record(line, Text(piece, continues=True, resumes=resumes))
        line, piece, resumes = line + piece.count("\n"), following, True
    if piece.strip() or resumes:
        yield Record(line, Text(piece, resumes=resumes))
