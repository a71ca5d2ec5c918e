"""The user's tokenizer, data and schedule, found among the variables of the calling code."""

import sys
import time
import traceback
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

from truetune.doctor.adapters.pytorch.calls import aligned, as_array
from truetune.doctor.adapters.pytorch.sandbox import private_randomness
from truetune.doctor.checks.coverage import ANSWER_COLUMNS
from truetune.doctor.evidence import IGNORED, Batch, Resumed, Setup, Task

MOST_RECORDS, MOST_SECONDS = 4096, 1.0
HOLDERS = ("dataset", "collate_fn", "tokenizer", "scheduler", "optimizer")
"""Attributes by which one such object holds another."""
LIBRARIES = ("torch", "truetune", "_pytest", "pluggy")


def variables(frames: Iterable[FrameType]) -> Iterator[tuple[str, Any]]:
    """The innermost frame's first."""
    for frame in frames:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in LIBRARIES:
            yield from (*frame.f_locals.items(), *frame.f_globals.items())


class Surroundings:
    def __init__(self, known: Sequence[Any], model: torch.nn.Module) -> None:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        objects = [*known, *(value for _, value in variables(frames))]
        for level in (slice(None), slice(len(objects), None)):
            objects += [held for each in objects[level] for held in _held_by(each)]
        base = sys.modules.get("transformers.tokenization_utils_base")
        tokenizers = _among(objects, base.PreTrainedTokenizerBase) if base else ()
        self.tokenizer = next(iter(tokenizers), None)
        self.records = _records(objects)
        self._saved_steps = _saved_steps(objects)
        self._unloaded = bool(self._saved_steps) and _left_unloaded(objects, model)
        # Weakly, so that whatever the script deletes is freed.
        self._kept = list(map(weakref.ref, _among(objects, DataLoader | Optimizer | LRScheduler)))

    def loader(self) -> Any:
        """The one with the most rows is taken to be the training set's."""
        sized = [each for each in self._all(DataLoader) if hasattr(each.dataset, "__len__")]
        return max(sized, key=lambda loader: len(loader.dataset), default=None)

    def optimizers(self) -> list[Optimizer]:
        return [each for each in self._all(Optimizer) if not hasattr(each, "optimizer")]

    def scheduler(self, optimizers: Sequence[Optimizer]) -> Any:
        own = (s for s in self._all(LRScheduler) if any(s.optimizer is o for o in optimizers))
        outermost = sorted(own, key=lambda scheduler: not hasattr(scheduler, "_schedulers"))
        return next(iter(outermost), None)

    def stray_schedulers(self) -> list[Any]:
        """Those of an optimiser that has never taken a step."""
        return [s for s in self._all(LRScheduler) if not hasattr(s.optimizer, "_opt_called")]

    def resumed(self, optimizer: Optimizer) -> Resumed | None:
        """Before the first update, from any part that believes the run to be under way."""
        scheduler = self.scheduler([optimizer])
        schedule = None if scheduler is None else scheduler.last_epoch
        own = steps_taken(optimizer.state) if "betas" in optimizer.defaults else None
        # A schedule that is stepped before the optimiser is one ahead from the start.
        run = max(self._saved_steps, schedule if schedule and schedule > 1 else 0)
        weights = 0 if own and self._unloaded else None
        return Resumed(run=run, optimizer=own, schedule=schedule, weights=weights) if run else None

    def _all(self, kind: type) -> Iterator[Any]:
        return iter(_among([each() for each in self._kept], kind))


def _among(objects: Iterable[Any], kind: Any) -> list[Any]:
    return [each for each in objects if issubclass(type(each), kind)]


def _records(objects: Iterable[Any]) -> list[Mapping[str, Any]]:
    """Rows as the user wrote them."""
    for each in objects:
        listed = type(each) is list and each and type(each[0]) is dict
        columns = each[0] if listed else each.column_names if _is_dataset(each) else ()
        if any(name in columns for name in ("messages", "prompt", *ANSWER_COLUMNS)):
            return list(items_of(each))
    return []


def _saved_steps(objects: Iterable[Any]) -> int:
    """By the optimiser in a checkpoint that the script has loaded."""
    kept = (value for each in _among(objects, dict) for value in islice(dict.values(each), 16))
    states = [each["state"] for each in kept if type(each) is dict and "param_groups" in each]
    return max((steps_taken(state) or 0 for state in states), default=0)


def _left_unloaded(objects: Iterable[Any], model: torch.nn.Module) -> bool:
    """A checkpoint holds weights beside its optimiser, and the model has none of them."""
    trained = [p for p in model.parameters() if p.requires_grad and type(p) is torch.nn.Parameter]
    saved = [
        tensor
        for checkpoint in _among(objects, dict)
        if _saved_steps([checkpoint])
        for part in _among(dict.values(checkpoint), dict)
        for tensor in _among(dict.values(part), torch.Tensor)
    ]
    for weight in (each for each in trained if each.ndim == 2):
        if alike := [tensor for tensor in saved if tensor.shape == weight.shape]:
            return not any(weight[0].equal(tensor[0].to(weight)) for tensor in alike)
    return False


def steps_taken(state: Mapping[Any, Any]) -> int | None:
    """By an optimiser's state. None if it keeps no count."""
    counts = [int(each["step"]) for each in state.values() if "step" in each]
    return max(counts, default=None if state else 0)


def describe_loader(setup: Setup, loader: Any) -> None:
    samplers = (loader.sampler, getattr(loader.batch_sampler, "sampler", None))
    stock = type(loader.collate_fn).__module__.startswith("transformers.")
    setup.rows = len(loader.dataset)
    setup.shuffled = any(
        isinstance(each, RandomSampler) or getattr(each, "shuffle", False) for each in samplers
    )
    setup.answers_only = stock and masks_prompts(loader.dataset)


def schedule_progress(scheduler: Any) -> tuple[int, int] | None:
    """How far it has come, and the length that it was given."""
    rule = next(iter(getattr(scheduler, "lr_lambdas", ())), None)
    given = getattr(rule, "keywords", {}).get("num_training_steps")
    length = given or getattr(scheduler, "total_steps", None) or getattr(scheduler, "T_max", None)
    return (scheduler.last_epoch, length) if length else None


def items_of(dataset: Any) -> Iterator[Any]:
    """As many rows as are quick to get, evenly spread. A stream cannot be read twice."""
    if not hasattr(dataset, "__len__") or isinstance(dataset, torch.utils.data.IterableDataset):
        return iter(())
    items, deadline = [], time.monotonic() + MOST_SECONDS
    with private_randomness(torch.device("cpu")):
        for index in range(0, len(dataset), len(dataset) // MOST_RECORDS + 1):
            items.append(dataset[index])
            if time.monotonic() > deadline:
                break
    return iter(items)


def plain_items(dataset: Any) -> Iterator[Any]:
    """No rows, if getting them would run the user's code."""
    plain = type(dataset) in (list, TensorDataset)
    stored = _is_dataset(dataset) and dataset.format["type"] != "custom"
    return items_of(dataset if plain or stored else None)


def masks_prompts(dataset: Any) -> bool:
    """Whether the rows come with labels that leave their start out. Runs no code of the user's."""
    if not (type(dataset) is list or _is_dataset(dataset)):
        return False
    return bool(items := list(islice(dataset, 32))) and all(map(_masks_its_prompt, items))


def _masks_its_prompt(item: Any) -> bool:
    with suppress(TypeError, KeyError, IndexError, ValueError):
        ids, labels = (np.asarray(item[name]) for name in ("input_ids", "labels"))
        if ids.shape == labels.shape:  # and the start is more than padding and a start token
            return len(np.unique(ids[: np.argmax(labels != IGNORED)])) > 3
    return False


def batches_of(items: Iterable[Any], task: Task | None = None) -> Iterator[Batch]:
    """A batch for each row that has its token ids. Given a `task`, with the row's labels."""
    for item in items:
        fields = item if isinstance(item, Mapping) else {}
        ids = fields.get("input_ids", item[0] if isinstance(item, tuple) else None)
        with suppress(TypeError, ValueError):
            if ids is not None and (tokens := np.asarray(ids).reshape(1, -1)).dtype.kind in "iu":
                mask = fields.get("attention_mask")
                attended = None if mask is None else np.asarray(mask).reshape(1, -1) != 0
                yield Batch(ids=tokens, attended=attended, labels=task and _labels_of(item, task))


def _labels_of(item: Any, task: Task) -> Any:
    labels = item[-1] if isinstance(item, tuple) else item.get("labels", item.get("label"))
    with suppress(TypeError, ValueError, RuntimeError):
        return as_array(aligned(torch.as_tensor(labels)[None], task))
    return None


def labels_in(error: BaseException) -> torch.Tensor | None:
    """Those that the crashed code had in hand."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for name, value in variables(reversed(frames)):
        named = value.items() if issubclass(type(value), Mapping) else [(name, value)]
        for key, each in named:
            if key in ("labels", "label") and issubclass(type(each), torch.Tensor):
                return each
    return None


def _is_dataset(value: Any) -> bool:
    return type(value).__module__ == "datasets.arrow_dataset"


def _held_by(value: Any) -> list[Any]:
    """Without asking for attributes, which may run the user's code."""
    if issubclass(type(value), type | type(sys) | torch.Tensor):
        return []
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return []
    return [attributes[name] for name in HOLDERS if name in attributes]
