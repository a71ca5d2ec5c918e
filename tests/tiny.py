"""Tiny random models and a small real tokenizer, made on the spot."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMaskedLM,
    PreTrainedTokenizerFast,
)

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
VOCAB = 272
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "initializer_range": 0.1,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}
WINDOWED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "head_dim": 8}
SHARED_EXPERT = {
    "num_experts": 4,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
FAMILIES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {"head_dim": 8},
    "mistral": {"sliding_window": 5},
    "gemma2": {
        **WINDOWED,
        "head_dim": 8,
        "query_pre_attn_scalar": 4,
        "attn_logit_softcapping": 1.0,
        "final_logit_softcapping": 2.0,
    },
    "gemma3_text": {**WINDOWED, "head_dim": 8},
    "phi3": {},
    "granite": {"logits_scaling": 3.0, "attention_multiplier": 0.3, "residual_multiplier": 0.5},
    "cohere": {"logit_scale": 0.5},
    "olmo2": {},
    "gpt2": {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0},
    "qwen3_moe": {**EXPERTS, "num_experts": 4, "moe_intermediate_size": 16},
    "gpt_oss": {**WINDOWED, **EXPERTS, "num_local_experts": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 8,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
}


def tokenizer(chat_template=CHATML):
    """One token per byte. As in SmolLM2, the pad token is the end token."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({t: i for i, t in enumerate(SPECIAL + alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        chat_template=chat_template,
    )


def model(family="llama", **changes):
    config = AutoConfig.for_model(family, **SHAPE | FAMILIES.get(family, {}) | changes)
    torch.manual_seed(0)
    built = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for name, parameter in built.named_parameters():
            if name.endswith("bias"):  # at zero, a dropped bias would go unseen
                parameter.normal_(std=0.1)
    return built


def vision_wrapper(family):
    """A text model inside a vision wrapper: gemma3, paligemma or qwen3_5."""
    siglip = {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    tower = {
        "gemma3": siglip,
        "paligemma": siglip,
        "qwen3_5": {
            "depth": 1,
            "num_heads": 2,
            "out_hidden_size": 32,
            "num_position_embeddings": 4,
        },
    }[family]
    config = AutoConfig.for_model(
        family,
        text_config=SHAPE | FAMILIES.get(f"{family}_text", {"head_dim": 8}),
        vision_config={"hidden_size": 16, "intermediate_size": 16, **tower},
        **({"mm_tokens_per_image": 4} if family == "gemma3" else {}),
    )
    torch.manual_seed(0)
    return AutoModelForImageTextToText.from_config(config, dtype=torch.float32)


def save_encoder(folder, family="bert", **changes):
    """A folder with bert, distilbert or roberta, whose tokenizer wraps each text in two tokens."""
    backend = tokenizer().backend_tokenizer
    ends = [("<|endoftext|>", 0), ("<|im_end|>", 2)]
    backend.post_processor = processors.TemplateProcessing(
        "<|endoftext|> $A <|im_end|>", None, ends
    )
    roles = dict(zip(("cls_token", "pad_token", "sep_token"), SPECIAL, strict=True))
    PreTrainedTokenizerFast(tokenizer_object=backend, **roles).save_pretrained(folder)
    shape = SHAPE | {"max_position_embeddings": 64, "pad_token_id": 1, "hidden_dim": 48}
    config = AutoConfig.for_model(family, **shape | changes)
    torch.manual_seed(0)
    AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
    return str(folder)


def save(folder, family="llama", chat_template=CHATML, **changes):
    """A model folder that `truetune train` takes."""
    model(family, **changes).save_pretrained(folder)
    tokenizer(chat_template).save_pretrained(folder)
    return str(folder)
