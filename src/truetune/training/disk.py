"""Writes that a kill, a power cut or a full disk cannot leave half done."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from truetune.findings import UsageError


class CannotWrite(UsageError):
    def __init__(self, problem: str, way_on: str = "Make room, or give another --out.") -> None:
        super().__init__(f"{problem} {way_on}")
        self.problem = problem


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CannotWrite(f"Cannot write {path}: {error.strerror or error}.") from None
    except Exception as error:
        # safetensors and tokenizers raise types of their own, with the system's error as text.
        if not (code := re.search(r"os error (\d+)", str(error))):
            raise
        raise CannotWrite(f"Cannot write {path}: {os.strerror(int(code[1]))}.") from None


@contextmanager
def whole(path: Path) -> Iterator[Path]:
    """Gives a path to write a file or a folder at. It becomes `path` once it is on the disk."""
    partial = _partial(path)
    with writing(path):
        try:
            _delete(partial)
            yield partial
            sync(partial)
            partial.replace(path)
            _flush(path.parent)
        finally:
            _delete(partial)


def replace_text(path: Path, text: str) -> None:
    with whole(path) as partial:
        partial.write_text(text, encoding="utf-8")


def remove(folder: Path) -> None:
    """It loses its name first, so that nobody meets half of it."""
    if folder.exists():
        _delete(_partial(folder))
        _delete(folder.rename(_partial(folder)))


def sweep(folder: Path) -> None:
    """Deletes what a killed writer left."""
    for path in folder.glob(".*.partial"):
        _delete(path)


def sync(path: Path) -> None:
    """Waits until a file, or a folder and its files, are on the disk."""
    for each in (*path.rglob("*"), path):
        _flush(each)


def _flush(path: Path) -> None:
    folder = path.is_dir()
    with suppress(OSError) if folder else nullcontext():  # not every file system syncs folders
        handle = os.open(path, os.O_RDONLY if folder else os.O_RDWR)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
