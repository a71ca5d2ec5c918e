"""The weights that give a plain model the outputs of one with an adapter."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from peft import set_peft_model_state_dict
from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.utils.integrations import dequantize_module_weight
from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from truetune.exporting.checkpoint import Weight

ADAPTER = "default"


class Changed(Weight):
    """A weight that is not the checkpoint's."""


def is_quantized(module: nn.Module) -> bool:
    return type(module).__module__.startswith("bitsandbytes") and hasattr(module, "in_features")


def restore_precision(model: nn.Module, adapter: dict[str, Tensor]) -> None:
    """peft rounds a trained head to the dtype of the base as it loads it."""
    for name, parameter in model.named_parameters():
        if ADAPTER in name.split(".") and parameter.is_floating_point():
            parameter.data = parameter.data.float()
    set_peft_model_state_dict(model, adapter)


def plain_weights(module: Any) -> dict[str, Weight]:
    """By the names that they have in a model without an adapter."""
    if isinstance(module, ModulesToSaveWrapper):
        saved = plain_weights(module.modules_to_save[ADAPTER])
        return {name: _changed(weight, torch.clone) for name, weight in saved.items()}
    if isinstance(module, TrainableTokensWrapper):
        return plain_weights(module.token_adapter)
    if isinstance(module, ParamWrapper):
        weights, name = plain_weights(module.base_layer), module.parameter_name
        if module.lora_B[ADAPTER].weight.any():  # peft adds empty ones to experts as it loads
            weights[name] = _changed(weights[name], partial(_add_to_parameter, module))
        return weights
    if isinstance(module, LoraLayer | TrainableTokensLayer):
        weights = plain_weights(module.base_layer)
        change = _add_update if isinstance(module, LoraLayer) else _put_rows
        return weights | {"weight": _changed(weights["weight"], partial(change, module))}

    weights = {name: Weight.of(p) for name, p in module.named_parameters(recurse=False)}
    if is_quantized(module):
        # The adapter has learned to go with the quantised values, so it is merged into those.
        shape = module.out_features, module.in_features
        weights["weight"] = (
            Changed(shape[::-1], torch.float32, lambda: dequantized(module).T)
            if _was_conv1d(module)
            else Changed(shape, torch.float32, partial(dequantized, module))
        )
    for prefix, child in module.named_children():
        weights |= {f"{prefix}.{name}": weight for name, weight in plain_weights(child).items()}
    return weights


def dequantized(module: nn.Module) -> Tensor:
    return dequantize_module_weight(module).float()


def _was_conv1d(module: nn.Module) -> bool:
    """GPT-2's layers keep their weights transposed, until they are quantised."""
    return issubclass(getattr(module, "source_cls", object), Conv1D)


def _changed(weight: Weight, change: Callable[[Tensor], Tensor]) -> Changed:
    return Changed(weight.shape, torch.float32, lambda: change(weight.read().float()).detach())


def _add_update(layer: Any, weight: Tensor) -> Tensor:
    update, turned = layer.get_delta_weight(ADAPTER), _was_conv1d(layer.base_layer)
    merged = weight + (update.T if turned else update)
    if not layer.use_dora[ADAPTER]:
        return merged
    inputs = 0 if turned or layer.fan_in_fan_out or ADAPTER in layer.lora_embedding_A else 1
    magnitude = layer.lora_magnitude_vector[ADAPTER].weight.unsqueeze(inputs)
    return merged.mul_(magnitude / merged.norm(dim=inputs, keepdim=True))


def _add_to_parameter(layer: Any, weight: Tensor) -> Tensor:
    exact = copy.copy(layer)
    exact.get_param = lambda: weight  # peft rounds the update to this tensor's dtype
    return _add_update(exact, weight)


def _put_rows(layer: Any, weight: Tensor) -> Tensor:
    rows = torch.tensor(layer.token_indices[ADAPTER], device=weight.device)
    return weight.index_copy(0, rows, layer.trainable_tokens_delta[ADAPTER].float())
