"""From a loaded model back to its checkpoint, whose tensors transformers renames and fuses."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from truetune.exporting.checkpoint import FLOATS, Weight
from truetune.exporting.merging import Changed
from truetune.findings import UsageError

_WRAPPERS = re.compile(r"\.(base_layer|token_adapter)\b")
_BITSANDBYTES_STATE = re.compile(r"\.weight\.|\.(SCB|weight_format)$")


def plain_name(name: str) -> str:
    """Without what peft adds to the name of a module that it adapts."""
    return _WRAPPERS.sub("", name)


class Stored:
    def __init__(self, model: Any, weights: Mapping[str, Weight]) -> None:
        self._model, self._weights = model, weights
        # Unpacking a quantised tensor cannot be reversed, and changes no name.
        model._weight_conversions = [
            conversion
            for conversion in model._weight_conversions
            if not any(map(_unpacks, getattr(conversion, "operations", ())))
        ]

    def undo_rounding(self) -> None:
        """Loading casts all weights to one dtype, and a checkpoint can hold several."""
        for name, parameter in self._model.named_parameters():
            old = self._weights.get(next(iter(self._parts(plain_name(name), Weight.of(parameter)))))
            if old and old.shape == parameter.shape and old.dtype != parameter.dtype:
                floats = {old.dtype, parameter.dtype} <= set(FLOATS.values())
                parameter.data = old.read().to(parameter.device) if floats else parameter.data

    def updated(self, plain: Mapping[str, Weight], tied: list[str]) -> dict[str, Weight]:
        """The checkpoint with the `Changed` weights in place. `tied` ones are not added to it."""
        weights, towers = dict(self._weights), self._towers()
        for name, weight in plain.items():
            for key, part in self._parts(name, weight).items():
                old = self._weights.get(key)
                if old is None:
                    if isinstance(weight, Changed) and name not in tied:
                        weights[key] = part
                elif old.dtype in FLOATS.values():
                    if isinstance(weight, Changed) and not name.startswith(towers):
                        weights[key] = part
                elif isinstance(weight, Changed):
                    if old.dtype not in (torch.uint8, torch.int8):
                        raise UsageError(
                            f"The base holds {key} in {old.dtype}, into which an adapter cannot be "
                            "merged. Serve the adapter itself, or train on a 16-bit base."
                        )
                    weights[key] = part
        return {key: w for key, w in weights.items() if not _BITSANDBYTES_STATE.search(key)}

    def keys_in_use(self, plain: Mapping[str, Weight]) -> set[str]:
        buffers = {name: Weight.of(buffer) for name, buffer in self._model.named_buffers()}
        return {key for name, w in {**buffers, **plain}.items() for key in self._parts(name, w)}

    def _parts(self, name: str, weight: Weight) -> dict[str, Changed]:
        def read(key: str) -> Tensor:
            return revert_weight_conversion(self._model, {name: weight.read()})[key]

        outline = {name: torch.empty(weight.shape, device="meta")}
        return {
            self._key(key): Changed(tuple(part.shape), weight.dtype, partial(read, key))
            for key, part in revert_weight_conversion(self._model, outline).items()
        }

    def _key(self, key: str) -> str:
        prefix = f"{self._model.base_model_prefix}."
        spellings = key, key.removeprefix(prefix), prefix + key
        return next((each for each in spellings if each in self._weights), key)

    def _towers(self) -> tuple[str, ...]:
        """A vision wrapper's parts beside its text model. Training at most quantised them."""
        parts = dict(self._model.base_model.named_children())
        if parts.pop("language_model", None) is None:
            return ()
        return tuple(f"{self._model.base_model_prefix}.{name}." for name in parts)


def _unpacks(operation: Any) -> bool:
    return type(operation).__module__.startswith("transformers.integrations.")
