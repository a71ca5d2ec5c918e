"""From a model back to its checkpoint, whose tensors transformers renames, fuses and splits."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    PrefixChange,
    WeightConverter,
    rename_source_key,
    revert_weight_conversion,
)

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
        if not hasattr(model, "_weight_conversions"):  # unpacking FP8 or MXFP4 drops the record
            usual = get_model_conversion_mapping(model, add_legacy=False)
            model._weight_conversions = [c for c in usual if not isinstance(c, PrefixChange)]
        # Unpacking a quantised tensor cannot be reversed, and changes no name.
        model._weight_conversions = [
            conversion
            for conversion in model._weight_conversions
            if not any(map(_unpacks, getattr(conversion, "operations", ())))
        ]
        self._converters = [
            conversion.reverse_transform()
            for conversion in reversed(model._weight_conversions)
            if isinstance(conversion, WeightConverter)
        ]
        self._converted = lru_cache(maxsize=1)(lambda convert: convert())

    def undo_rounding(self) -> None:
        """Loading casts all weights to one dtype, and a checkpoint can hold several."""
        for name, parameter in self._model.named_parameters():
            if self._origin(plain_name(name)):
                continue  # even in the same shape, its values may be stored in another order
            (key,) = self._parts({plain_name(name): Weight.of(parameter)})
            old = self._weights.get(key)
            if old and old.shape == parameter.shape and _is_cast(old.dtype, parameter.dtype):
                parameter.data = old.read().to(parameter.device)

    def updated(self, plain: Mapping[str, Weight], tied: list[str]) -> dict[str, Weight]:
        """The checkpoint with the `Changed` weights in place. `tied` ones are not added to it."""
        weights, towers = dict(self._weights), self._towers()
        for group in self._groups(plain):
            name, weight = next(iter(group.items()))
            changed = any(isinstance(each, Changed) for each in group.values())
            for key, part in self._parts(group).items():
                old = self._weights.get(key)
                if changed:
                    self._refuse_if_packed(key)
                if old is None:
                    replaced = changed and name not in tied
                elif old.dtype in FLOATS.values():
                    rounded = self._origin(name) is not None and _is_cast(old.dtype, weight.dtype)
                    replaced = (changed or rounded) and not name.startswith(towers)
                else:
                    replaced = changed
                if replaced:
                    weights.pop(key, None)  # written in a row, the parts need one conversion
                    weights[key] = part
        return {key: w for key, w in weights.items() if not _BITSANDBYTES_STATE.search(key)}

    def keys_in_use(self, plain: Mapping[str, Weight]) -> set[str]:
        buffers = {name: Weight.of(buffer) for name, buffer in self._model.named_buffers()}
        return {key for group in self._groups({**buffers, **plain}) for key in self._parts(group)}

    def _refuse_if_packed(self, key: str) -> None:
        old = self._weights.get(key)
        if f"{key}_blocks" in self._weights:
            form = "MXFP4"
        elif old and old.dtype not in (*FLOATS.values(), torch.uint8, torch.int8):
            form = str(old.dtype)
        else:
            return
        raise UsageError(
            f"The base holds {key} in {form}, into which an adapter cannot be merged. "
            "Serve the adapter itself, or train on a 16-bit base."
        )

    def _origin(self, name: str) -> str | None:
        """None for a weight that loading at most renamed."""
        origin, pattern = rename_source_key(name, [], self._converters)
        return None if pattern is None else origin

    def _groups(self, plain: Mapping[str, Weight]) -> Iterable[dict[str, Weight]]:
        """Weights that were split from one tensor, such as q, k and v, go back together."""
        groups: dict[str, dict[str, Weight]] = {}
        for name, weight in plain.items():
            groups.setdefault(self._origin(name) or name, {})[name] = weight
        return groups.values()

    def _parts(self, group: Mapping[str, Weight]) -> dict[str, Changed]:
        def convert() -> dict[str, Tensor]:
            return revert_weight_conversion(self._model, {n: w.read() for n, w in group.items()})

        def read(key: str) -> Tensor:
            return self._converted(convert)[key]

        outline = {n: torch.empty(w.shape, dtype=w.dtype, device="meta") for n, w in group.items()}
        return {
            self._key(key): Changed(tuple(part.shape), part.dtype, partial(read, key))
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


def _is_cast(stored: torch.dtype, loaded: torch.dtype) -> bool:
    return stored != loaded and {stored, loaded} <= set(FLOATS.values())


def _unpacks(operation: Any) -> bool:
    return type(operation).__module__.startswith("transformers.integrations.")
