"""A file, a folder or bytes to a history. The content decides the format, never the name."""

import csv
import json
import re
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any

from truetune import collector
from truetune.doctor.logs import console, events
from truetune.doctor.logs.history import History, of_table
from truetune.doctor.logs.table import LOSSES, Entry, Table, column, of_entries, role_of
from truetune.findings import UsageError

MOST_BYTES = 256 * 2**20
LONGEST_HEAD = 2**17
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
    with collector.paused():
        history = of_table(_events(name, contents) if events.is_events(first) else _text(first))
    if not (history.loss or history.eval_loss):
        raise UsageError(
            f"{name} holds no loss. Give {FORMATS}; a loss is a value named like loss, "
            "train_loss or val_loss. The Trainer logs one every `logging_steps` steps."
        )
    return history


def _events(name: str, contents: tuple[tuple[bytes, bool], ...]) -> Table:
    try:
        return events.table((each, "val_" if validation else "") for each, validation in contents)
    except events.DAMAGE:
        raise UsageError(f"{name} is a damaged event file. Copy it again.") from None


def _text(content: bytes) -> Table:
    text = content.decode(json.detect_encoding(content), errors="replace").strip()
    first = re.split(r"[\r\n]", text[:LONGEST_HEAD], maxsplit=1)[0]
    if whole := of_entries(_json(text)):
        return whole
    lines = of_entries(_json_lines(text, first))
    if _losses_in(lines) > 1:
        return lines
    # Console output too may begin with a line of JSON, such as the run's settings.
    return max(lines, _csv(text, first) or console.table(text), key=_losses_in)


def _losses_in(table: Table) -> int:
    return max((len(each) for name, each in table.items() if role_of(name) in LOSSES), default=0)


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


def _json_lines(text: str, first: str) -> list[Entry]:
    """The last line may be cut short, as in a job that is still running."""
    if not isinstance(_loaded(first), dict):
        return []
    *lines, last = filter(None, text.splitlines())
    entries = _loaded(f"[{','.join(lines)}]") or map(_loaded, lines)
    return [entry for entry in (*entries, _loaded(last)) if isinstance(entry, dict)]


def _loaded(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return None


def _csv(text: str, first: str) -> Table:
    delimiter = max(",;\t", key=first.count)
    with suppress(csv.Error):
        names = next(csv.reader([first], delimiter=delimiter), [])
        if LOSSES.intersection(map(role_of, names)) and not console.PAIR.search(first.lower()):
            if delimiter == ";":  # as spreadsheets write where the decimal mark is a comma
                text = text.replace(",", ".")
            rows = csv.reader(text.splitlines()[1:], delimiter=delimiter)
            columns = zip(names, zip_longest(*rows), strict=False)
            found = {name: column(cells) for name, cells in columns if role_of(name)}
            return found if any(found.values()) else {}
    return {}
