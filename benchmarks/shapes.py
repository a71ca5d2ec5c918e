"""Models of a real shape with random weights, which take as long to train as the real ones."""

import sys
from pathlib import Path

CONTEXT = 32768
SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
    "tie_word_embeddings",
)
SHAPES = {
    "llama-3b": ("llama", 3072, 8192, 28, 24, 8, 128, 128256, True),  # Llama 3.2
    "llama-8b": ("llama", 4096, 14336, 32, 32, 8, 128, 128256, False),  # Llama 3.1
    "qwen2-0.5b": ("qwen2", 896, 4864, 24, 14, 2, 64, 151936, True),  # Qwen2.5
    "qwen3-4b": ("qwen3", 2560, 9728, 36, 32, 8, 128, 151936, True),
}


def make(shape: str, tokenizer_source: str, device: str, folder: Path) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_source, model_max_length=CONTEXT)
    family, *sizes = SHAPES[shape]
    config = AutoConfig.for_model(
        family,
        **dict(zip(SIZES, sizes, strict=True)),
        max_position_embeddings=CONTEXT,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    partial = folder.with_name(f"{folder.name}.partial")  # an interrupted save is never reused
    model.save_pretrained(partial)
    tokenizer.save_pretrained(partial)
    partial.rename(folder)


if __name__ == "__main__":
    shape, tokenizer_source, device, folder = sys.argv[1:]
    make(shape, tokenizer_source, device, Path(folder))
