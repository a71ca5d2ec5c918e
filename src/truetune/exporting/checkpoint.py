"""A checkpoint's tensors, read and written one at a time."""

import json
import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor
from transformers.utils import cached_file

from truetune.findings import UsageError

FLOATS = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
SHARD_BYTES = 5 * 10**9
WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


@dataclass(frozen=True)
class Weight:
    """A tensor that takes no memory until it is read."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls(tuple(tensor.shape), tensor.dtype, tensor.detach)

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def to(self, dtype: torch.dtype) -> "Weight":
        return Weight(self.shape, dtype, lambda: self.read().to(dtype))


def find_file(model: str, name: str) -> Path | None:
    """A file of a model folder or of a Hub model, if it has one."""
    try:
        found = cached_file(model, name, _raise_exceptions_for_missing_entries=False)
    except (OSError, ValueError):
        return None
    return Path(found) if found else None


def read_weights(model: str) -> dict[str, Weight]:
    """Mapped from the disk, by the names that they have there."""
    first = next(filter(None, (find_file(model, name) for name in WEIGHTS)), None)
    if first is None:
        raise UsageError(
            f"Cannot find the weights of {model}. Put them back where the run had them."
        )
    weights: dict[str, Weight] = {}
    try:
        names = [first.name]
        if first.suffix == ".json":
            names = sorted(set(json.loads(first.read_bytes())["weight_map"].values()))
        for name in names:
            file = find_file(model, name) or first.with_name(name)
            if file.suffix == ".safetensors":
                tensors = load_file(file)
            else:
                tensors = torch.load(file, "cpu", weights_only=True, mmap=True)
            weights |= {key: Weight.of(tensor) for key, tensor in tensors.items()}
    except (OSError, ValueError, KeyError, RuntimeError, SafetensorError) as error:
        raise UsageError(f"Cannot read the weights of {model}: {error}. Restore them.") from None
    return weights


def main_dtype(weights: Mapping[str, Weight]) -> str:
    """The float in which most values are kept. A config can be wrong about it."""
    values: Counter[torch.dtype] = Counter()
    for weight in weights.values():
        values[weight.dtype] += math.prod(weight.shape)
    return max(FLOATS, key=lambda name: values[FLOATS[name]])


def write_weights(weights: Mapping[str, Weight], folder: Path) -> None:
    shards: list[dict[str, Weight]] = []
    room = 0
    for name, weight in weights.items():
        if not shards or weight.size > room:
            shards.append({})
            room = SHARD_BYTES
        shards[-1][name] = weight
        room -= weight.size
    if len(shards) == 1:
        return _write_shard(shards[0], folder / WEIGHTS[0])
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        _write_shard(shard, folder / file)
        places |= dict.fromkeys(shard, file)
    size = sum(weight.size for weight in weights.values())
    index = {"metadata": {"total_size": size}, "weight_map": places}
    (folder / WEIGHTS[1]).write_text(json.dumps(index, indent=2) + "\n")
    return None


def _write_shard(weights: Mapping[str, Weight], path: Path) -> None:
    """The library's own writer needs all of a file's tensors in memory at once."""
    names = sorted(weights, key=lambda name: -weights[name].dtype.itemsize)  # keeps each aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        weight = weights[name]
        span = [end, end := end + weight.size]
        header[name] = {"dtype": _code(weight.dtype), "shape": weight.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.write(weights[name].read().cpu().reshape(-1).view(torch.uint8).numpy().data)


def _code(dtype: torch.dtype) -> str:
    """The format's name for a dtype, from the header of a file with nothing in it."""
    return json.loads(save({"": torch.empty(0, dtype=dtype)})[8:])[""]["dtype"]
