"""Token rows kept between runs, one file for each set of data and settings."""

import hashlib
import json
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any
from zipfile import BadZipFile

from truetune.data.store import Store
from truetune.findings import UsageError

MAX_SIZE = 8 * 2**30
ABANDONED_AFTER = 3600
"""Seconds without a write, after which a partial file is taken for that of a killed run."""
Build = Callable[[IO[bytes]], None]


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(os.environ.get("TRUETUNE_CACHE") or Path(home, "truetune")) / "rows"


def cache_key(*inputs: Any) -> str:
    """Of the inputs and of this package's code, since a change in either can change the rows."""
    key = hashlib.sha256(json.dumps(inputs, sort_keys=True, default=str).encode())
    for path in sorted(Path(__file__).parent.glob("*.py")):
        key.update(path.read_bytes())
    return key.hexdigest()


def stored(key: str | None, build: Build) -> Store:
    """From the cache, or built. With no key, or no folder to keep it in, nothing is kept."""
    folder = cache_folder()
    try:
        if key is None or not _is_private(folder):
            with tempfile.TemporaryFile() as file:
                build(file)
                return Store(file)
        entry = folder / f"{key}.rows"
        with suppress(OSError, ValueError, KeyError, EOFError, OverflowError, BadZipFile):
            os.utime(entry)
            with entry.open("rb") as kept:
                return Store(kept)
        return _add(entry, build)
    except OSError as error:
        raise UsageError(
            f"Cannot write the token rows: {error}. Free some space, or point TRUETUNE_CACHE and "
            "TMPDIR at a disk that has it."
        ) from None


def _is_private(folder: Path) -> bool:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.chmod(0o700)  # fails on a folder of someone else's
    except OSError:
        return False
    return True


def _add(entry: Path, build: Build) -> Store:
    """An entry appears whole or not at all, so runs need no lock and a kill does no harm."""
    handle, name = tempfile.mkstemp(".partial", dir=entry.parent)
    try:
        with os.fdopen(handle, "w+b") as file:
            build(file)
            os.fsync(handle)
            store = Store(file)
        with suppress(OSError):
            Path(name).replace(entry)
    finally:
        with suppress(OSError):
            Path(name).unlink()
    _trim(entry.parent)
    return store


def _trim(folder: Path) -> None:
    """Keeps the most recently used entries that fit."""
    files = []
    for path in (*folder.glob("*.rows"), *folder.glob("*.partial")):
        with suppress(OSError):  # another run may have removed it
            files.append((path.stat().st_mtime, path.stat().st_size, path))
    room = MAX_SIZE
    for used, size, path in sorted(files, reverse=True):
        if path.suffix == ".rows" and size <= room:
            room -= size
        elif path.suffix == ".rows" or used < time.time() - ABANDONED_AFTER:
            with suppress(OSError):
                path.unlink()
