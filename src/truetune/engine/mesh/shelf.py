"""Loads a model whose layers' weights stay in the checkpoint's files until they are asked for."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from truetune.engine import loading, quantization
from truetune.engine.overrides import Place, place_of, swapped


def layers_of(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


class Shelf:
    """Until a layer is filled, its weights are noise that all layers share.

    That is enough to learn the model's structure and to add an adapter; zeros would hide what
    depends on what. The true values are maps of the files, whose pages all processes share and the
    system may drop.
    """

    def __init__(self, quantize: str) -> None:
        self.reader: loading.Reader = partial(_Mapped, shelf=self)
        self.stored: dict[nn.Parameter, Tensor] = {}
        self._quantize, self._hooks = quantize, ExitStack()

    def put(self, model: Any, device: torch.device, dtype: torch.dtype) -> None:
        self._dtype, loaded_as = dtype, model.dtype
        within = {parameter for layer in layers_of(model) for parameter in layer.parameters()}
        self._spared = quantization.read_directly(model.config)
        noise: dict[tuple[torch.Size, torch.dtype], Tensor] = {}
        generator = torch.Generator(device).manual_seed(0)
        for parameter in model.parameters():
            wanted = dtype if parameter.dtype == loaded_as else parameter.dtype
            if parameter not in within:
                parameter.data = parameter.data.to(device, wanted, copy=True)
                continue
            if (form := (parameter.shape, wanted)) not in noise:
                empty = torch.empty(parameter.shape, dtype=wanted, device=device)
                noise[form] = empty.normal_(std=0.02, generator=generator)
            self.stored[parameter], parameter.data = parameter.data, noise[form]
            if parameter.requires_grad:
                hook = parameter.register_post_accumulate_grad_hook(_forget_gradient)
                self._hooks.enter_context(hook)

    def fill(self, layer: nn.Module) -> None:
        self._hooks.close()
        for (parent, name), module in self._filled(layer).items():
            setattr(parent, name, module)

    def run(self, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """Fills the layer for one pass."""
        noise = {parameter: parameter.data for parameter in layer.parameters()}
        with swapped(self._filled(layer)):
            output = type(layer).forward(layer, *args, **kwargs)
        for parameter, data in noise.items():
            parameter.data = data
        return output

    def _filled(self, layer: nn.Module) -> dict[Place, nn.Module]:
        """Gives the modules that are to take the place of its linear ones, if any are."""
        for parameter in layer.parameters():
            if parameter in self.stored:
                parameter.data = self.stored[parameter].to(parameter, copy=True)
        return {
            place_of(layer, name): _in_4_bits(module, self._dtype)
            for name, module in layer.named_modules()
            if self._quantize == "4bit" and type(module) is nn.Linear and "lora_" not in name
            if self._spared.isdisjoint(name.split("."))
        }


def _forget_gradient(parameter: Tensor) -> None:
    """The search for weights that text never reaches only asks whether there is one."""
    parameter.grad = parameter.data


def _in_4_bits(linear: nn.Linear, dtype: torch.dtype) -> nn.Module:
    """As `quantization.arguments` has it, but packed into floats, which alone FSDP can gather."""
    quantization.require("--quantize 4bit")
    with loading.quiet():
        from bitsandbytes.nn import Linear4bit, Params4bit

    form = {"quant_type": "nf4", "compress_statistics": True, "quant_storage": dtype}
    packed = Linear4bit(linear.in_features, linear.out_features, False, device="meta", **form)
    weight = Params4bit(linear.weight.data, requires_grad=False, module=packed, **form)
    packed.weight, packed.bias = weight.to(linear.weight.device), linear.bias
    quantization.settle(packed, dtype)
    module: nn.Module = packed
    return module


@dataclass(frozen=True)
class _Mapped(loading.Checkpoint):
    shelf: Shelf = field(kw_only=True)

    def config(self) -> Any:
        config = super().config()
        config.dtype = None  # so that "auto" asks the files
        return config

    def load(
        self, device: torch.device, dtype: torch.dtype, quantize: str = "none", **arguments: Any
    ) -> tuple[Any, list[str]]:
        # On the CPU and in the files' own dtype, transformers maps tensors and copies none.
        as_stored: Any = "auto"
        model, new_modules = super().load(torch.device("cpu"), as_stored, **arguments)
        vars(model).pop("hf_device_map", None)  # or peft would take the model for an offloaded one
        self._move_buffers(model, device, dtype)
        self.shelf.put(model, device, dtype)
        model.config.dtype = model.config.get_text_config().dtype = dtype
        return model, new_modules

    def _move_buffers(self, model: Any, device: torch.device, dtype: torch.dtype) -> None:
        """Those that the model works out for itself are worked out again in the job's dtype."""
        build = self.objective.auto_class(model.config).from_config
        with loading.quiet(), torch.random.fork_rng([]), init_empty_weights(include_buffers=False):
            fresh = build(self.config(), dtype=dtype, trust_remote_code=self.trust_remote_code)
        saved = model.state_dict()
        for name, made in fresh.named_buffers():
            values = model.get_buffer(name) if name in saved else made
            setattr(*place_of(model, name), values.to(device, made.dtype))
