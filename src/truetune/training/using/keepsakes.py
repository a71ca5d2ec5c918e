"""What a run keeps of its data, so that using it needs the data no more."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from truetune.data.prepare import Prepared
from truetune.data.rows import Row
from truetune.data.system_prompt import shared_system
from truetune.findings import UsageError
from truetune.training.disk import writing

FILE_NAME = "held_out.npz"


@dataclass(frozen=True)
class HeldOut:
    rows: list[Row]
    train_keys: np.ndarray
    """A hash of each training row, by which it is known again."""


def facts(prepared: Prepared) -> dict[str, Any]:
    """For the run's record."""
    return {
        "system": shared_system(prepared),
        "labels": prepared.labels or list(prepared.built.tally.classes),
        "longest_row": prepared.whole.longest,
        "longest_answer": int(prepared.whole.store.targets.max()),
    }


def keep_held_out(folder: Path, prepared: Prepared) -> None:
    rows = prepared.eval.take(range(len(prepared.eval)))
    with writing(folder / FILE_NAME):
        np.savez(
            folder / FILE_NAME,
            ids=np.concatenate([np.empty(0, np.int32), *(row.ids for row in rows)]),
            is_target=np.concatenate([np.empty(0, bool), *(row.is_target for row in rows)]),
            lengths=np.array([len(row.ids) for row in rows], np.int64),
            numbers=np.array([row.number for row in rows], np.int64),
            train_keys=prepared.train.keys,
        )


def held_out(folder: Path) -> HeldOut:
    """Empty if the file was taken away, as it may be before a run is passed on."""
    if not (path := folder / FILE_NAME).exists():
        return HeldOut([], np.empty(0, np.int64))
    try:
        with np.load(path, allow_pickle=False) as kept:
            ends = kept["lengths"].cumsum()
            ids, flags = (np.split(kept[name], ends)[:-1] for name in ("ids", "is_target"))
            return HeldOut(list(map(Row, ids, flags, kept["numbers"].tolist())), kept["train_keys"])
    except (OSError, ValueError, KeyError, EOFError, BadZipFile) as error:
        raise UsageError(f"Cannot read {path} ({error}). Delete it, and give DATA.") from None
