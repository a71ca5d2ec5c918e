"""A frozen base in 4 or 8 bits, through bitsandbytes."""

from importlib.util import find_spec
from typing import Any

import torch
from torch import nn
from transformers import BitsAndBytesConfig, FineGrainedFP8Config, Mxfp4Config

from truetune.findings import UsageError

BYTES_PER_WEIGHT = {"4bit": 0.52, "8bit": 1.0}
UNPACKED = {"mxfp4": Mxfp4Config, "fp8": FineGrainedFP8Config}
READ_DIRECTLY = {"gemma3n_text": "altup", "mamba": "dt_proj", "hy_v4": "weights_proj"}
"""By the kind of model: small modules whose weights it takes for floats."""


def is_available() -> bool:
    return find_spec("bitsandbytes") is not None


def require(option: str) -> None:
    if not is_available():
        raise UsageError(f"{option} needs bitsandbytes: pip install 'truetune[quant]'")


def of_checkpoint(config: Any) -> str | None:
    """How the checkpoint is quantised already: 4bit, 8bit, another method's name, or not at all."""
    saved = getattr(config, "quantization_config", None)
    if not saved:
        return None
    saved = saved if isinstance(saved, dict) else saved.to_dict()
    return next(
        (f"{n}bit" for n in (4, 8) if saved.get(f"load_in_{n}bit")), saved.get("quant_method")
    )


def read_directly(config: Any) -> set[str]:
    name = READ_DIRECTLY.get(config.get_text_config().model_type)
    return {name} if name else set()


def arguments(config: Any, quantize: str, dtype: torch.dtype, spared: list[str]) -> dict[str, Any]:
    """For `from_pretrained`. `spared` modules keep their precision."""
    if unpack := UNPACKED.get(of_checkpoint(config) or ""):  # their kernels have no backward pass
        return {"quantization_config": unpack(dequantize=True)}
    if quantize not in BYTES_PER_WEIGHT or of_checkpoint(config):
        return {}
    require(f"--quantize {quantize}")
    settings = BitsAndBytesConfig(
        load_in_4bit=quantize == "4bit",
        load_in_8bit=quantize == "8bit",
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=[*spared, *(f".*{name}" for name in read_directly(config))],
    )
    return {"quantization_config": settings}


def settle(model: nn.Module, dtype: torch.dtype) -> None:
    """4-bit layers compute in the job's precision, whatever the checkpoint asked for."""
    for module in model.modules():
        if type(module).__name__ == "Linear4bit":
            # Evaluation on some CPUs would repack the weights into a form that cannot train.
            vars(module).update(support_avx512bf16_for_cpu=False)
            vars(module).update(compute_dtype=dtype, compute_type_is_set=True)


def weight_bytes(outline: nn.Module, head: nn.Module, quantize: str, dtype: torch.dtype) -> int:
    linear = sum(
        m.weight.numel() for m in outline.modules() if type(m) is nn.Linear and m is not head
    )
    rest = sum(parameter.numel() for parameter in outline.parameters()) - linear
    return int(linear * BYTES_PER_WEIGHT.get(quantize, dtype.itemsize) + rest * dtype.itemsize)
