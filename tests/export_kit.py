"""Small runs to export, and the stock libraries' view of them."""

import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import tiny
import truetune
from training_kit import SUMS, train
from truetune.engine import loading
from truetune.progress import Observer

IDS = torch.tensor([[1, *range(40, 70), 2]])


def save_base(folder, family="llama", dtype=torch.float32, tokenizer=None, **changes):
    tiny.model(family, **changes).to(dtype).save_pretrained(folder)
    (tokenizer or tiny.tokenizer()).save_pretrained(folder)
    return folder


def quick_run(base, out, data=SUMS[:8], **options):
    return train(base, out, data, **{"steps": 2, "warmup": 0, "engine": "plain"} | options)


def export(run, out, **options):
    return truetune.export(run, out, observer=Observer(), **options)


def tensors(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def logits(folder, ids=IDS):
    adapter = (folder / "adapter_config.json").exists()
    loader = AutoPeftModelForCausalLM if adapter else AutoModelForCausalLM
    with torch.no_grad():
        return loader.from_pretrained(str(folder), dtype=torch.float32)(input_ids=ids).logits


def as_trained(run, quantize="none"):
    model = loading.load_saved(run.model_dir, torch.device("cpu"), torch.float32, None, quantize)
    with torch.no_grad():
        return model(input_ids=IDS).logits


def assert_same_model(out, run, ids=IDS):
    torch.testing.assert_close(logits(out, ids), logits(run.model_dir, ids), atol=2e-5, rtol=0)


def share_lost(exported, trained, base):
    return float((exported - trained).norm() / (base - trained).norm())
