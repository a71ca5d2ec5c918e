"""A run folder, opened for use."""

import json
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from truetune.config_file import ConfigFile
from truetune.findings import UsageError
from truetune.kinds import PATH
from truetune.options import Options
from truetune.training.folder import CONFIG, holds_run

FORMAT = 1
FACTS = {"model", "data", "fingerprint", "counts", "longest_answer", "hardware", "finished"}
FACTS |= {"asked", "plan", "memory", "why"}
"""That the record of every format has."""
ADAPTER = "adapter_config.json"


@dataclass(frozen=True)
class SavedRun:
    folder: Path
    options: Options
    """As resolved."""
    record: dict[str, Any]
    weights: str = "model"
    """The folder of the model to use: `model`, or `best`."""

    @property
    def base(self) -> str:
        return str(self.record["model"])

    @property
    def system(self) -> str | None:
        """The system prompt that all its rows shared, or else --system."""
        return self.record.get("system") or self.options.system

    @property
    def has_adapter(self) -> bool:
        return self.options.method == "lora"

    @property
    def checkpoint(self) -> str:
        """What holds the tuned model's config and weights, but for those of an adapter."""
        return self.base if self.has_adapter else str(self.model_dir)

    @cached_property
    def model_dir(self) -> Path:
        """Its settings are whole: without them, the libraries would quietly take others."""
        if not (folder := self.folder / self.weights).is_dir():
            if (self.folder / "model").is_dir():
                raise UsageError(f"{self.folder} has no best folder. Give the run itself.")
            raise UsageError(f"{self.folder} has no model: the run stopped or is not over yet.")
        if self.has_adapter:
            _settings(folder / ADAPTER, "base_model_name_or_path")
        if not self.has_adapter or self.options.task == "classify":
            _settings(folder / "config.json", "model_type")
        _settings(folder / "tokenizer_config.json")
        self._generation(folder)
        return folder

    @property
    def generation(self) -> dict[str, Any]:
        """The saved settings for generating, with the stop tokens. A classifier has none."""
        return self._generation(self.model_dir)

    def _generation(self, folder: Path) -> dict[str, Any]:
        classifies = self.options.task == "classify"
        return {} if classifies else _settings(folder / "generation_config.json")


def _settings(file: Path, needed: str = "") -> dict[str, Any]:
    try:
        found = json.loads(file.read_bytes())
        if isinstance(found, dict) and (not needed or found.get(needed)):
            return found
        problem = f"it has no {needed or 'settings'}"
    except (OSError, ValueError) as error:
        problem = getattr(error, "strerror", None) or str(error)
    raise UsageError(f"{file} is not as its run saved it: {problem}. Copy the folder again.")


def open_run(run: str | os.PathLike[str]) -> SavedRun:
    """Takes a run's folder, its `model` or `best` folder, or what `train` returned."""
    folder, weights = Path(PATH.take("RUN", run)), "model"
    if folder.name in ("model", "best") and not (folder / CONFIG).exists():
        folder, weights = folder.parent, folder.name
    if not holds_run(folder):
        raise _no_run(folder)
    damaged = UsageError(f"{folder / CONFIG} is not as its run wrote it. Copy the folder again.")
    try:
        config = ConfigFile.read(folder / CONFIG)
        written_as = int(config.record["format"])
    except (UsageError, KeyError, TypeError, ValueError):
        raise damaged from None
    if written_as > FORMAT:
        raise UsageError(f"{folder} was written by a newer truetune. Upgrade to open it.")
    if FACTS - config.record.keys():
        raise damaged
    try:
        return SavedRun(folder, Options.gather(**config.values), config.record, weights)
    except UsageError as error:
        raise UsageError(f"In {folder / CONFIG}: {error}") from None


def _no_run(folder: Path) -> UsageError:
    why = f"it has no run's {CONFIG}" if folder.exists() else "there is no such folder"
    near = sorted(filter(holds_run, [folder.parent, *folder.glob("*")]))
    hint = f" Did you mean {near[-1]}?" if near else ""
    return UsageError(f"{folder} is not a run folder: {why}.{hint}")
