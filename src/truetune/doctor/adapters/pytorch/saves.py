"""What `save_pretrained` wrote, held against the model in memory."""

import functools
import io
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

from truetune.doctor.adapters.pytorch import sandbox
from truetune.doctor.adapters.pytorch.describe import (
    device_of,
    is_transformers,
    obstacle,
    stock_model,
)
from truetune.doctor.adapters.pytorch.outbox import Outbox
from truetune.doctor.adapters.pytorch.samples import sample
from truetune.doctor.adapters.pytorch.subject import TorchSubject
from truetune.doctor.evidence import Change, Saved, Unable
from truetune.doctor.session import Watch

ONE_ROW = Change(crop=(slice(0, 1), slice(0, 512)))


def _trained_samples(model: Any) -> dict[str, np.ndarray]:
    return sample({n: p for n, p in model.named_parameters() if p.requires_grad})


class Saves:
    def __init__(
        self, watch: Watch, subject: TorchSubject, outbox: Outbox, end_step: Callable[[], None]
    ) -> None:
        self._watch, self._subject, self._outbox, self._end_step = watch, subject, outbox, end_step
        self._before_merge: np.ndarray | None = None
        self._count = 0
        self._on = True
        self._other: str | None = None
        """Where a model with the starting weights was saved."""
        self._kept = False
        """Something was saved that may be the trained model."""
        self.routine = True
        """Saves may be a running job's checkpoints, of which only a few are read back."""
        if not is_transformers(model := subject.model):
            return
        stock = stock_model(model)
        self._start = {} if obstacle(model) else _trained_samples(model)
        self._models = weakref.WeakSet({model, stock})
        for kind in set(map(type, self._models)):
            watch.patch(kind, "save_pretrained", self._wrap_save)
        watch.patch(torch, "save", self._wrap_pickle)
        if stock is not model and hasattr(model, "merge_and_unload"):
            watch.patch(type(model.base_model), "merge_and_unload", self._wrap_merge)
            watch.patch(type(model.base_model), "unload", self._wrap_merge)

    def stop(self) -> None:
        self._on = False
        if self._other and not self._kept:
            self._outbox.doctor.saved(Saved(path=self._other, untrained=True))

    def _wrap_save(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def save(model: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(model, save_directory, *args, **kwargs)
            converted = kwargs.get("path_initial_model_for_weight_conversion")
            if self._on and model in self._models and not converted:
                with self._checking():
                    self._check(model, Path(save_directory))
            elif self._on and not converted:
                with self._checking():
                    self._note_other(model, str(save_directory))
            return result

        return save

    def _wrap_pickle(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def save(obj: Any, *args: Any, **kwargs: Any) -> Any:
            self._kept |= isinstance(obj, dict | torch.nn.Module)
            return original(obj, *args, **kwargs)

        return save

    def _wrap_merge(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def merge(tuner: Any, *args: Any, **kwargs: Any) -> Any:
            if original.__name__ == "unload" and self._kept:
                self._models.discard(tuner.model)  # with the adapter safe, the base is wanted
            if self._on and tuner.model in self._models:
                with self._checking():
                    self._before_merge = self._outputs(self._subject.model)
            return original(tuner, *args, **kwargs)

        return merge

    @contextmanager
    def _checking(self) -> Iterator[None]:
        with self._watch.shield():
            self._end_step()
            self._outbox.flush()
            try:
                yield
            except Unable as reason:
                self._watch.not_checked("The saved model", str(reason))

    def _check(self, model: Any, folder: Path) -> None:
        self._count, self._kept = self._count + 1, True
        skipped = self.routine and self._count.bit_count() > 1 and self._count > 4
        if skipped or not self._watch.leads or self._outbox.first_batch is None:
            return
        if self._subject.obstacle:
            raise Unable(self._subject.obstacle)
        if model is stock_model(model):
            before = self._before_merge
            trained = self._outputs(self._subject.model) if before is None else before
            if np.isfinite(trained).all():
                loaded = self._outputs(self._load(model, folder))
                self._outbox.doctor.saved(Saved(path=str(folder), trained=trained, loaded=loaded))
        else:
            missing = [*self._left_out(model, folder), *self._unsaved_head(stock_model(model))]
            self._outbox.doctor.saved(Saved(path=str(folder), missing=missing))

    def _note_other(self, model: Any, folder: str) -> None:
        """A copy, such as the best so far, is taken on trust unless it was never trained."""
        if self._outbox.first_batch is None or obstacle(model):
            return
        saved = sample({n: p for n, p in model.named_parameters() if n in self._start})
        same = [np.array_equal(values, self._start[name]) for name, values in saved.items()]
        if 0 < len(same) <= 2 * sum(same):  # a new adapter has only its zeros in common
            self._other = folder
        else:
            self._kept = True

    def _outputs(self, model: Any) -> np.ndarray:
        if (batch := self._outbox.first_batch) is None:
            raise Unable("no step was taken")
        return self._subject.run(model, batch, ONE_ROW).outputs

    def _load(self, stock: Any, folder: Path) -> Any:
        import transformers

        device = device_of(stock)
        for where in (device, sandbox.CPU):
            sandbox.require_room(sandbox.size_of(stock.parameters()), where)
        verbosity = transformers.logging.get_verbosity()
        transformers.logging.set_verbosity_error()
        try:
            with sandbox.experiment(device), redirect_stderr(io.StringIO()):
                return (
                    type(stock)
                    .from_pretrained(folder, ignore_mismatched_sizes=True, local_files_only=True)
                    .to(device)
                )
        except (OSError, TypeError, ValueError) as error:
            raise Unable(f"loading it failed with {error!r:.200}") from None
        finally:
            transformers.logging.set_verbosity(verbosity)

    def _left_out(self, model: Any, folder: Path) -> Iterator[str]:
        """An adapter's files rename its tensors, so each is looked for by its values."""
        if any(config.peft_type != "LORA" for config in model.peft_config.values()):
            raise Unable("its adapter is no LoRA")
        files = [
            file
            for name in ("", *model.peft_config)
            if (file := folder / name / "adapter_model.safetensors").exists()
        ]
        if not files:
            raise Unable("it is not in the safetensors format")
        kept = [each for file in files for each in sample(load_file(file)).values()]
        exact = {each.tobytes() for each in kept}
        for name, values in _trained_samples(model).items():
            alike = (
                k for k in kept if k.shape == values.shape and np.allclose(k, values, 2**-7, 1e-7)
            )
            if values.tobytes() not in exact and next(alike, None) is None:
                yield name

    def _unsaved_head(self, stock: Any) -> Iterator[str]:
        """A classifier's head that its checkpoint lacks is drawn at random at every load."""
        saved_as = stock.config.architectures or ()
        if self._subject.setup.task != "classify" or any("Classification" in a for a in saved_as):
            return
        for name, head in stock.named_children():
            if head is not stock.base_model and not hasattr(head, "modules_to_save"):
                frozen = (n for n, p in head.named_parameters() if not p.requires_grad)
                yield from (f"{name}.{each}" for each in frozen)
