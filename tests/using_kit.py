"""Rows to learn, and what the stock libraries make of a run."""

import json

import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

import truetune
from truetune.progress import Observer

SYSTEM = "Name it."
PETS = [
    {"system": SYSTEM, "prompt": f"{n} {sound}", "answer": pet}
    for n in range(10)
    for sound, pet in {"woof": "dog", "miaow": "cat", "tweet": "bird"}.items()
]


class Listener(Observer):
    def __init__(self):
        self.findings = []

    def found(self, finding):
        self.findings.append((finding.code, finding.severity))


def load(run, **options):
    return truetune.load(run, **{"observer": Observer()} | options)


def evaluate(run, data=None, **options):
    return truetune.evaluate(run, data, **{"observer": Observer()} | options)


def stock_answers(run, prompts, cap):
    """By `generate`, a prompt at a time. A prompt is a chat, or text to continue."""
    folder = run.model_dir
    adapter = (folder / "adapter_config.json").exists()
    model = (AutoPeftModelForCausalLM if adapter else AutoModelForCausalLM).from_pretrained(folder)
    tokenizer, answers = AutoTokenizer.from_pretrained(folder), []
    stops = json.loads((folder / "generation_config.json").read_text())["eos_token_id"]
    for prompt in prompts:
        if not isinstance(prompt, str):
            prompt = tokenizer.apply_chat_template(
                prompt, add_generation_prompt=True, tokenize=False
            )
        ids = torch.tensor([tokenizer.encode(prompt)])
        mask = torch.ones_like(ids)
        whole = model.generate(
            input_ids=ids, attention_mask=mask, max_new_tokens=cap, eos_token_id=stops
        )
        answers.append(tokenizer.decode([i for i in whole[0, ids.shape[1] :] if i not in stops]))
    return answers


def chat_of(prompt, system=None):
    opening = [{"role": "system", "content": system}] if system else []
    return [*opening, {"role": "user", "content": prompt}]
