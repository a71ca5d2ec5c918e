"""The system prompt that all of a job's rows have."""

import re

from truetune.data.dialect import ASKED, SYSTEM
from truetune.data.prepare import Prepared
from truetune.data.sharing import common_prefix

_DATED_LINE = re.compile(r".*\d{4}.*")


def shared_system(prepared: Prepared) -> str | None:
    if systems := prepared.built.tally.systems:
        return (systems[0] or None) if len(systems) == 1 else None
    return _in_tokens(prepared) if prepared.task == "chat" else None


def _in_tokens(prepared: Prepared) -> str | None:
    """For rows that came with their template applied: what stands where it puts a system prompt."""
    chat = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": ASKED}]
    try:
        written = prepared.tokenizer.apply_chat_template(chat, tokenize=False)
    except Exception:  # there may be no template; and one is a program, which can raise anything
        return None
    before, _, rest = written.partition(SYSTEM)
    if not (after := rest.partition(ASKED)[0]).strip():
        return None
    shared = prepared.train.take([0])[0].ids
    for ids, _, lengths, _ in prepared.train.blocks():
        for start, length in zip(lengths.cumsum() - lengths, lengths, strict=True):
            shared = shared[: common_prefix(shared, ids[start : start + length])]
    opening = ".*".join(map(re.escape, _DATED_LINE.split(before)))
    text = prepared.tokenizer.backend_tokenizer.decode(shared.tolist(), False)
    found = re.match(rf"{opening}(?s:(.+?)){re.escape(after.rstrip())}", text)
    return found[1] if found else None
