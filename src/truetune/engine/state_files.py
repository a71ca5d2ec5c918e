"""Live tensors to safetensors files, and back into the same memory."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from truetune.engine import randomness
from truetune.engine.layout import Misfit
from truetune.engine.machine import Machine
from truetune.engine.optimizer import Optimizer

SHARD_BYTES = 2**30
"""Saving needs about this much of the host's memory, however large the model."""
RANDOM = "random.safetensors"


def save(folder: Path, optimizer: Optimizer, machine: Machine, weights_only: bool) -> None:
    """The trained weights, and all else that the next step depends on."""
    _write(folder, "weights", optimizer.parameters)
    if not weights_only:
        _write(folder, "optimizer", optimizer.state())
        streams = {d.type: randomness.state_of(d) for d in randomness.drawn_on(machine.device)}
        save_file(streams, folder / RANDOM, {"precision": machine.precision})


def restore(folder: Path, optimizer: Optimizer, machine: Machine, weights_only: bool) -> None:
    """In place, since CUDA graphs and folded blocks hold the tensors."""
    _read(folder, "weights", optimizer.parameters)
    if not weights_only:
        first_scale = optimizer.loss_scale.clone()
        _read(folder, "optimizer", optimizer.state())
        with safe_open(folder / RANDOM, "pt") as file:
            if file.metadata()["precision"] != machine.precision:
                optimizer.loss_scale.copy_(first_scale)
        streams = load_file(folder / RANDOM)
        for device in randomness.drawn_on(machine.device):
            if device.type in streams:  # a run may have moved to another kind of device
                randomness.restore(streams[device.type], device)


def _write(folder: Path, stem: str, tensors: Mapping[str, Tensor]) -> None:
    for number, names in enumerate(_shards(tensors), 1):
        # Copies, since safetensors takes no views of one storage.
        copies = {
            name: tensors[name].detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name in names
        }
        save_file(copies, folder / f"{stem}-{number:05}.safetensors")


def _shards(tensors: Mapping[str, Tensor]) -> Iterator[list[str]]:
    names, size = [], 0
    for name, tensor in tensors.items():
        names.append(name)
        if (size := size + tensor.nbytes) >= SHARD_BYTES:
            yield names
            names, size = [], 0
    if names:
        yield names


@torch.no_grad()
def _read(folder: Path, stem: str, tensors: Mapping[str, Tensor]) -> None:
    unread = dict(tensors)
    for path in sorted(folder.glob(f"{stem}-*.safetensors")):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                saved, live = file.get_tensor(name), unread.pop(name, None)
                if live is None:
                    raise Misfit(f"this job has no {name}")
                if _form(saved) != _form(live):
                    raise Misfit(f"{name} was {_form(saved)}, and is now {_form(live)}")
                live.copy_(saved)
    if unread:
        raise Misfit(f"the checkpoint has no {next(iter(unread))}")


def _form(tensor: Tensor) -> str:
    return f"{list(tensor.shape)} in {str(tensor.dtype).removeprefix('torch.')}"
