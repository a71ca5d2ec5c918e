"""Answer unseen chats without and with an adapter, using only transformers and peft.

python examples/before_and_after.py RUN/model CHATS.jsonl
"""

import argparse
import json
import sys
from pathlib import Path

import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer


def main(adapter: str, chats_file: Path) -> int:
    lines = chats_file.read_text(encoding="utf-8").splitlines()
    chats = [json.loads(line)["messages"] for line in lines]
    expected = [chat[-1]["content"] for chat in chats]

    tokenizer = AutoTokenizer.from_pretrained(adapter, padding_side="left")
    model = AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)
    prompts = tokenizer.apply_chat_template(
        [chat[:-1] for chat in chats], add_generation_prompt=True, padding=True, return_tensors="pt"
    )

    def answers() -> list[str]:
        output = model.generate(**prompts, max_new_tokens=40, do_sample=False)
        new_tokens = output[:, prompts["input_ids"].shape[1] :]
        return tokenizer.batch_decode(new_tokens, skip_special_tokens=True)

    with model.disable_adapter():
        before = answers()
    after = answers()

    print(f"\nPrompt          {chats[0][-2]['content']}")
    print(f"Expected        {expected[0]!r}")
    for when, given in (("Before", before), ("After", after)):
        verdict = f"{when} ({'right' if given[0] == expected[0] else 'wrong'})"
        print(f"{verdict:<16}{given[0]!r}")
    right_before, right_after = (sum(map(str.__eq__, given, expected)) for given in (before, after))
    print(f"\nOf {len(chats)} unseen prompts, {right_before} right before and {right_after} after.")
    return 0 if after[0] == expected[0] != before[0] else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("adapter")
    parser.add_argument("chats_file", type=Path)
    sys.exit(main(**vars(parser.parse_args())))
