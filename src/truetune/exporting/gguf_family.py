"""A model's architecture, as llama.cpp describes it."""

from typing import Any

import gguf
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
}
ROPE_KEYS = {
    "default": set(),
    "linear": {"factor"},
    "yarn": {"factor", "original_max_position_embeddings"},
    "llama3": {"factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"},
}


class Unsupported(Exception):
    """Says, as the end of a sentence, what only llama.cpp's own converter can write."""


class Family:
    def __init__(self, config: Any) -> None:
        if config.model_type not in ARCHITECTURES:
            raise Unsupported(f"the {config.model_type} family")
        self._config, self._rope = config, config.rope_parameters
        self._kind = self._rope.get("rope_type", "default")
        given = {key for key, value in self._rope.items() if value is not None}
        extra = given - {"rope_type", "type", "rope_theta"} - ROPE_KEYS.get(self._kind, set())
        if self._kind not in ROPE_KEYS or extra:
            raise Unsupported(f"this model's {self._kind} position scaling")
        if config.hidden_act != "silu" or (config.model_type == "qwen3" and config.attention_bias):
            raise Unsupported(f"this variant of {config.model_type}")
        self._architecture = ARCHITECTURES[config.model_type]
        self.name = gguf.MODEL_ARCH_NAMES[self._architecture]
        self._names = gguf.get_tensor_name_map(self._architecture, config.num_hidden_layers)
        heads = config.num_attention_heads
        self._head_size = getattr(config, "head_dim", None) or config.hidden_size // heads

    @property
    def context(self) -> int:
        """llama.cpp has no sliding window for these families, so it is right only within one."""
        config = self._config
        longest = config.max_position_embeddings
        slides = "sliding_attention" in (
            getattr(config, "layer_types", None) or ["sliding_attention"]
        )
        return min(longest, (slides and getattr(config, "sliding_window", None)) or longest)

    def describe(self, writer: gguf.GGUFWriter, vocab_size: int) -> None:
        config, rope = self._config, self._rope
        writer.add_vocab_size(vocab_size)
        writer.add_context_length(self.context)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(self._head_size)
        writer.add_value_length(self._head_size)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_dimension_count(self._head_size)
        writer.add_rope_freq_base(rope["rope_theta"])
        if self._kind in ("linear", "yarn"):
            writer.add_rope_scaling_type(gguf.RopeScalingType(self._kind))
            writer.add_rope_scaling_factor(rope["factor"])
        if self._kind == "yarn":
            writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])

    def constants(self) -> dict[str, Tensor]:
        """Llama 3 slows each rotary frequency by a factor of its own, which is kept as a tensor."""
        if self._kind != "llama3":
            return {}
        slowed = ROPE_INIT_FUNCTIONS["llama3"](self._config, "cpu")[0].double()
        steps = slowed.new_tensor(range(0, self._head_size, 2)) / self._head_size
        return {"rope_freqs.weight": (self._rope["rope_theta"] ** -steps / slowed).float()}

    def tensor_name(self, name: str) -> str:
        found = self._names.get_name(name, try_suffixes=(".weight", ".bias"))
        assert found, name
        return found

    def reorder(self, name: str, tensor: Tensor, *, back: bool = False) -> Tensor:
        """For Llama, llama.cpp rotates a head's neighbouring values, transformers its halves."""
        if self.name != "llama" or not (".q_proj." in name or ".k_proj." in name):
            return tensor
        pairs = (self._head_size // 2, 2) if back else (2, self._head_size // 2)
        return tensor.unflatten(0, (-1, *pairs)).transpose(1, 2).flatten(0, 2)
