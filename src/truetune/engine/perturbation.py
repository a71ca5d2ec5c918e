"""Moves trained tensors off zero for the length of a proof."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from peft.tuners.lora import LoraLayer
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor

from truetune.engine.trainable import trained


@contextmanager
def perturbed(model: nn.Module) -> Iterator[None]:
    """A tensor that starts at zero, as LoRA's B does, would hide others' gradients from a proof."""
    sizes = {p: 0.01 for p in trained(model).values() if p.dim() == 1 and not p.any()}
    for module in model.modules():
        if isinstance(module, LoraLayer):
            for adapter, layer in module.lora_B.items():
                sizes[layer.weight] = 0.04 / (module.r[adapter] ** 0.5 * module.scaling[adapter])
    originals = {parameter: parameter.detach().clone() for parameter in sizes}
    generator = torch.Generator().manual_seed(0)
    for parameter, size in sizes.items():
        noise = size * torch.randn(parameter.shape, generator=generator).to(parameter)
        if isinstance(parameter, DTensor):
            noise = distribute_tensor(
                noise, parameter.device_mesh, parameter.placements, src_data_rank=None
            )
        parameter.data += noise
    try:
        yield
    finally:
        for parameter, original in originals.items():
            parameter.data.copy_(original)
