"""A file, a folder or bytes to a history. The content decides the format, never the name."""

import csv
import json
import struct
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

from truetune.doctor.logs import console, events
from truetune.doctor.logs.history import Entry, History, gather, role_of
from truetune.findings import UsageError

MOST_BYTES = 256 * 2**20
LOG_NAMES = (
    "metrics.jsonl",
    "trainer_state.json",
    "trainer_log.jsonl",
    "metrics.csv",
    "*tfevents*",
)
FORMATS = (
    "trainer_state.json, JSON lines, CSV with a loss column, TensorBoard events, or console output"
)


def find(folder: Path) -> list[Path]:
    """The files of the one log that is in a folder, or failing that, up to two levels below."""
    for depth in ("", "checkpoint-*/", "*/", "*/*/"):
        for name in LOG_NAMES:
            if found := sorted(path for path in folder.glob(depth + name) if path.is_file()):
                return _one_log(folder, found)
    raise UsageError(f"{folder} holds none of {', '.join(LOG_NAMES)}. Name the log itself.")


def _one_log(folder: Path, found: list[Path]) -> list[Path]:
    homes = {path.parent for path in found}
    if all(home.name.startswith("checkpoint-") for home in homes):
        homes = {max(homes, key=lambda home: (len(home.name), home.name))}
    elif len({home.parent if home.name in ("train", "validation") else home for home in homes}) > 1:
        names = ", ".join(str(home.relative_to(folder)) for home in sorted(homes)[:5])
        raise UsageError(f"{folder} holds the logs of several runs ({names}). Name one of them.")
    return [path for path in found if path.parent in homes]


def read(files: list[Path]) -> History:
    contents = []
    for path in files:
        with path.open("rb") as file:
            contents.append((file.read(MOST_BYTES + 1), path.parent.name == "validation"))
    return parse(str(files[0]), *contents)


def parse(name: str, *contents: tuple[bytes, bool]) -> History:
    """Each content comes with whether it is Keras' separate file of validation figures."""
    if sum(len(content) for content, _ in contents) > MOST_BYTES:
        raise UsageError(
            f"{name} is larger than {MOST_BYTES // 2**20} MiB. Pass its lines with a loss: "
            "grep loss FILE | truetune explain -"
        )
    first = contents[0][0]
    history = gather(_events(name, contents) if events.is_events(first) else _text(first))
    if not (history.loss or history.eval_loss):
        raise UsageError(
            f"{name} holds no loss. Give {FORMATS}; a loss is a value named like loss, "
            "train_loss or val_loss. The Trainer logs one every `logging_steps` steps."
        )
    return history


def _events(name: str, contents: tuple[tuple[bytes, bool], ...]) -> Iterator[Entry]:
    try:
        scalars = [
            entry
            for content, validation in contents
            for entry in events.entries(content, "val_" if validation else "")
        ]
    except (LookupError, UnicodeDecodeError, struct.error):
        raise UsageError(f"{name} is a damaged event file. Copy it again.") from None
    by_epoch = any("epoch_loss" in entry for entry in scalars)  # Keras
    if by_epoch:
        scalars = [entry for entry in scalars if any("epoch_" in tag for tag in entry)]
        scalars.sort(key=lambda entry: entry["step"])
    for step, group in groupby(scalars, lambda entry: entry["step"]):
        merged = {tag: value for entry in group for tag, value in entry.items() if tag != "step"}
        yield {**merged, "epoch" if by_epoch else "step": step}


def _text(content: bytes) -> list[Entry]:
    text = content.decode(json.detect_encoding(content), errors="replace")
    return _json(text) or _json_lines(text) or _table(text) or console.entries(text)


def _json(text: str) -> list[Entry]:
    match _loaded(text):
        case {"log_history": list(history)} as state:
            return [state, *(entry for entry in history if isinstance(entry, dict))]
        case {"loss": list()} as columns:  # Keras' `history.history`
            lists = {name: each for name, each in columns.items() if isinstance(each, list)}
            rows = enumerate(zip(*lists.values(), strict=False), 1)
            return [{"epoch": epoch, **dict(zip(lists, row, strict=True))} for epoch, row in rows]
        case list(history):
            return [entry for entry in history if isinstance(entry, dict)]
    return []


def _json_lines(text: str) -> list[Entry]:
    """The last line may be cut short, as in a job that is still running."""
    lines = [line for line in text.splitlines() if line.strip()]
    if not lines or not isinstance(_loaded(lines[0]), dict):
        return []
    return [entry for entry in map(_loaded, lines) if isinstance(entry, dict)]


def _loaded(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return None


def _table(text: str) -> list[Entry]:
    lines = text.strip().splitlines() or [""]
    delimiter = max(",;\t", key=lines[0].count)
    with suppress(csv.Error):
        table = csv.DictReader(lines, delimiter=delimiter, restkey="")
        if {"loss", "eval_loss"} & {role_of(name) for name in table.fieldnames or ()}:
            if delimiter != ";":
                return list(table)
            # Spreadsheets part cells with semicolons where the decimal mark is a comma.
            return [{k: str(v).replace(",", ".") for k, v in row.items()} for row in table]
    return []
