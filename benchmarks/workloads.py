"""The workloads as token rows, so that no tool's own data handling is timed."""

import csv
import json
import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

Row = dict[str, Any]
Turn = tuple[str, str]

BATCH_SIZES = {"intent": 32, "agent": 4, "math": 32, "long": 4, "classify": 32}
HEADLINE = ["intent", "agent", "math", "long"]
WINDOW = 2048
IGNORED = -100


def load_tokenizer(model: str) -> Tokenizer:
    name = "tokenizer.json"
    tokenizer = Tokenizer.from_file(
        str(Path(model, name)) if Path(model).is_dir() else hf_hub_download(model, name)
    )
    tokenizer.no_padding()  # some files ask for a fixed length
    tokenizer.no_truncation()
    return tokenizer


def build(name: str, data: Path, tokenizer: Tokenizer) -> list[Row]:
    """One pass of whole steps: 16; 8 of `agent`, 64 of `classify`; or what the file holds."""
    batch_size = BATCH_SIZES[name]

    def count(available: int, steps: int = 16) -> int:
        if available < batch_size:
            raise ValueError(f"{data} holds less than one step of {name}")
        return min(steps, available // batch_size) * batch_size

    if name == "long":
        ids = _encode(tokenizer, (data / "text_wiki_demo.txt").read_text(encoding="utf-8"))
        windows = (ids[n * WINDOW : (n + 1) * WINDOW] for n in range(count(len(ids) // WINDOW)))
        return [{"input_ids": window, "labels": [IGNORED, *window[1:]]} for window in windows]
    if name == "classify":
        records = _banking(data)
        return [
            {
                "input_ids": tokenizer.encode(r["text"]).ids,
                "text": r["text"],
                "label": r["category"],
            }
            for r in random.Random(0).sample(records, count(len(records), steps=64))
        ]
    if name == "agent":
        chats = _agent_chats(data)
        chats = chats[: count(len(chats), steps=8)]
    else:
        chats = intent_chats(data) if name == "intent" else math_chats(data)
        chats = random.Random(0).sample(chats, count(len(chats)))
    return [_chatml(chat, tokenizer) for chat in chats]


def intent_chats(data: Path) -> list[list[Turn]]:
    """Banking77, with its labels listed in a system prompt: nearly all tokens are shared."""
    records = _banking(data)
    labels = ", ".join(sorted({record["category"] for record in records}))
    system = f"Name the intent of the customer's message. Answer with one of: {labels}."
    return [
        [("system", system), ("user", record["text"]), ("assistant", record["category"])]
        for record in records
    ]


def _agent_chats(data: Path) -> list[list[Turn]]:
    """Long retail chats with tool calls, which share a policy and the tools' schemas."""
    chats = []
    for record in _json_lines(data / "sys_tools_retail.jsonl"):
        (_, policy), *turns = (
            (message["role"], message.get("content") or json.dumps(message["tool_calls"]))
            for message in record["messages"]
        )
        chats.append([("system", policy + json.dumps(record["tools"])), *turns])
    return chats


def math_chats(data: Path) -> list[list[Turn]]:
    """GSM8K: short rows that share next to nothing."""
    records = _json_lines(data / "gsm8k_train.jsonl")
    return [[("user", record["question"]), ("assistant", record["answer"])] for record in records]


def _banking(data: Path) -> list[dict[str, str]]:
    with (data / "banking77_train.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def _json_lines(path: Path) -> list[dict[str, Any]]:
    with path.open(encoding="utf-8") as file:
        return [json.loads(line) for line in file if line.strip()]


def _chatml(chat: Iterable[Turn], tokenizer: Tokenizer) -> Row:
    row: Row = {"input_ids": [], "labels": []}
    for role, content in chat:
        pieces = [
            (f"<|im_start|>{role}\n", False),
            (f"{content}<|im_end|>", role == "assistant"),
            ("\n", False),
        ]
        for text, trained in pieces:
            ids = _encode(tokenizer, text)
            row["input_ids"] += ids
            row["labels"] += ids if trained else [IGNORED] * len(ids)
    return row


def _encode(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False).ids
