"""Do the tokens say what the user's rows say?"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from truetune.doctor.checks.sequences import Row, find
from truetune.doctor.evidence import Setup
from truetune.findings import Finding

EXCERPT, MOST_ROWS = 40, 256
Record = Mapping[str, Any]


def check_records(rows: Sequence[Row], setup: Setup) -> Iterator[Finding]:
    encode, decode = setup.vocabulary.encode, setup.vocabulary.decode
    if encode is None or decode is None or not setup.records:
        return
    dropped, fused = [], []
    pairs = list(_tokenised(setup.records, rows, decode))
    for record, ids in pairs:
        if isinstance(prompt := record.get("prompt"), str) and _fuses(encode(prompt), ids):
            if prompt in decode(ids):
                fused.append(prompt[-EXCERPT:])
        elif not _may_be_cut(ids, setup):
            text = _bare(decode(ids))
            parts = ((kind, _bare(decode(encode(part)))) for kind, part in _parts(record))
            dropped += [kind for kind, part in parts if part[:EXCERPT] not in text][:1]
    if dropped:
        yield Finding(
            code="content-dropped",
            severity="error",
            message=f"{len(dropped):,} of {len(pairs):,} rows hold {dropped[0]} that their tokens "
            "lack, so the model never sees it.",
            evidence={"rows": len(dropped), "part": dropped[0]},
            fix="Use a chat template that renders it, or write it into the message's content.",
        )
    if fused:
        yield Finding(
            code="answer-boundary",
            severity="warning",
            message=f"In {len(fused):,} of {len(pairs):,} rows the prompt's last token fuses with "
            "the answer's first, so training never sees the tokens that a prompt gives alone.",
            evidence={"rows": len(fused), "prompt_ends": fused[0]},
            fix="Move the prompt's trailing space to the start of the answer, or tokenise prompt "
            "and answer apart and join the ids.",
        )


def _tokenised(
    records: Sequence[Record], rows: Sequence[Row], decode: Callable[[Sequence[int]], str]
) -> Iterator[tuple[Record, list[int]]]:
    """A record that came without its ids is known by its words, if no other has the same."""
    if "input_ids" in records[0]:
        yield from ((record, list(record["input_ids"])) for record in records)
        return
    texts = {decode(ids := row.ids.tolist()): ids for row in rows[:MOST_ROWS]}
    questions = [_question(record) for record in records]
    for text, ids in texts.items():
        found = [r for r, words in zip(records, questions, strict=True) if words and words in text]
        if len(found) == 1:
            yield found[0], ids


def _question(record: Record) -> str:
    asked = [m.get("content") for m in _messages(record) if m.get("role") == "user"]
    words = asked[0] if asked else record.get("prompt")
    return words if isinstance(words, str) else ""


def _messages(record: Record) -> Iterator[Record]:
    for column in ("messages", "prompt", "completion"):
        if isinstance(record.get(column), list):
            yield from (message for message in record[column] if isinstance(message, Mapping))


def _parts(record: Record) -> Iterator[tuple[str, str]]:
    for message in _messages(record):
        for key in ("reasoning_content", "reasoning", "thinking"):
            if isinstance(message.get(key), str):
                yield "reasoning", message[key]
        yield from (("a tool call", name) for name in _names(message.get("tool_calls")))
        if isinstance(content := message.get("content"), str):
            yield f"a {message.get('role')} message", content
    yield from (("a tool's definition", name) for name in _names(record.get("tools")))


def _names(tools: Any) -> Iterator[str]:
    for tool in tools if isinstance(tools, list) else ():
        if isinstance(tool, Mapping) and (name := (tool.get("function") or tool).get("name")):
            yield name


def _fuses(prompt: list[int], ids: list[int]) -> bool:
    return find(np.array(ids[: len(prompt) + 2]), prompt) is None and (
        find(np.array(ids[: len(prompt) + 2]), prompt[:-2] or prompt[:-1]) is not None
    )


def _may_be_cut(ids: list[int], setup: Setup) -> bool:
    if setup.max_length is not None:
        return len(ids) >= setup.max_length
    return not set(ids[-3:]) & set(setup.vocabulary.stops)


def _bare(text: str) -> str:
    return "".join(text.split())
