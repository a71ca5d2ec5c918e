"""Examples to token rows. Batches are tokenised on a thread while the next is rendered."""

import hashlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from truetune.data.drafts import Draft, Drafter
from truetune.data.examples import BadRow, Example, Text, Tokens
from truetune.data.fidelity import Dropped
from truetune.data.store import TARGET, Packed, StoreWriter
from truetune.data.turns import NoAnswer, Turn

BATCH = 2**19
"""Characters."""
Batch = list[tuple[int, Draft]]
Ids = Iterator[list[int]]


class Encoder:
    def __init__(self, drafter: Drafter, writer: StoreWriter) -> None:
        self.drafter, self.writer = drafter, writer
        self.vocabulary, self.options = drafter.vocabulary, drafter.options
        self.max_length, self.tally = drafter.max_length, drafter.tally
        self.undated = hashlib.sha256()
        """Of the turns without the date, if the template writes one."""
        self._dates = list(drafter.form.template.dates.values()) if drafter.form else []
        self._begun: list[int] = []
        """The tokens of a document that have yet to fill a window."""

    def encode(self, examples: Iterable[tuple[int, Example | BadRow]]) -> None:
        with ThreadPoolExecutor(1) as thread:
            before = None
            for batch in self._batches(examples):
                started = batch, thread.submit(self._tokenise, batch)
                if before:
                    self._write(before[0], *before[1].result())
                before = started
            if before:
                self._write(before[0], *before[1].result())

    def _batches(self, examples: Iterable[tuple[int, Example | BadRow]]) -> Iterator[Batch]:
        batch: Batch = []
        size = 0
        for number, example in examples:
            if isinstance(example, BadRow):
                self.tally.add("unreadable", number, str(example))
                continue
            if self.options.bad_rows == "stop" and "unreadable" in self.tally.counts:
                continue  # the job is lost, and only the count is still wanted
            try:
                draft = self.drafter.draft(number, example)
            except BadRow as problem:
                kinds: dict[type, str] = {Dropped: "content-dropped", NoAnswer: "no-targets"}
                self.tally.add(kinds.get(type(problem), "template-refused"), number, str(problem))
                continue
            if draft is not None:
                batch.append((number, draft))
                size += _size(draft)
            if size >= BATCH:
                yield batch
                batch, size = [], 0
        yield batch

    def _tokenise(self, batch: Batch) -> tuple[Ids, Ids]:
        """Texts that open a sequence, and texts that continue one, each in the batch's order."""
        opening, continuing = [], []
        for _, draft in batch:
            if isinstance(draft, Text):
                opening.append(draft.text)
            elif isinstance(draft, list):
                for turn in draft:
                    opening.append(turn.prompt)
                    continuing.append(turn.target)
        encode = self.vocabulary.encode
        return iter(encode(opening)), iter(encode(continuing, continuing=True))

    def _write(self, batch: Batch, opening: Ids, continuing: Ids) -> None:
        for number, draft in batch:
            if isinstance(draft, Tokens):
                self._write_tokens(number, draft)
            elif isinstance(draft, Text):
                self._write_windows(number, next(opening), draft.continues)
            else:
                self._write_chat(number, [(next(opening), next(continuing)) for _ in draft])
                if self._dates:
                    self._digest(draft)

    def _write_tokens(self, number: int, row: Tokens) -> None:
        is_target = row.is_target | (self.options.train_on == "all")
        packed = np.where(is_target, row.ids | TARGET, row.ids)
        if not is_target[1:].any():
            self.tally.add("no-targets", number, "has no label to train, past its first token")
            return
        if len(packed) > self.max_length and (policy := self._overlong(number, len(packed))):
            if policy == "drop":
                return
            packed = packed[: self.max_length]
            if not (packed[1:] < 0).any():
                self.tally.add("nothing-fits", number)
                return
        packed[0] &= ~TARGET
        self.writer.add(number, [packed])

    def _write_windows(self, number: int, ids: list[int], continues: bool) -> None:
        """A window opens with the start token or else with the last token of the window before,
        so that each token of the document is a target once."""
        start, end = self.vocabulary.start, self.vocabulary.tokenizer.eos_token_id
        tokens = (self._begun or start) + ids + ([] if continues or end is None else [end])
        step = self.max_length - 1
        last = len(tokens) - (self.max_length if continues else 1)
        at = 0
        while at < last:
            window = np.array(tokens[at : at + self.max_length], np.int32)
            window[1:] |= TARGET
            window[: len(start)] = start
            self.writer.add(number, [window])
            at += step
        self._begun = tokens[at:] if continues else []

    def _write_chat(self, number: int, turns: list[tuple[list[int], list[int]]]) -> None:
        lengths = [len(prompt) + len(target) for prompt, target in turns]
        if max(lengths) > self.max_length and (policy := self._overlong(number, max(lengths))):
            if policy == "drop":
                return
            turns = turns[: next(at for at, n in enumerate(lengths) if n > self.max_length)]
            if not turns:
                self.tally.add("nothing-fits", number)
                return
        sequences = _merged(turns)
        if self.options.train_on == "all":
            sequences[-1][1:] |= TARGET
        self.writer.add(number, sequences)

    def _overlong(self, number: int, length: int) -> str | None:
        """What to do with the row. One that stops the job is kept whole, to be counted and shown."""
        self.tally.add("overlong", number, f"has {length:,} tokens")
        self.tally.longest = max(self.tally.longest, length)
        return None if self.options.overlong == "stop" else self.options.overlong

    def _digest(self, turns: list[Turn]) -> None:
        for prompt, target in turns:
            for date in self._dates:
                prompt = prompt.replace(date, "", 1)
            self.undated.update(f"{prompt}\0{target}\0".encode())


def _size(draft: Draft) -> int:
    if isinstance(draft, Tokens):
        return len(draft.ids)
    if isinstance(draft, Text):
        return len(draft.text)
    return sum(len(prompt) + len(target) for prompt, target in draft)


def _merged(turns: list[tuple[list[int], list[int]]]) -> list[Packed]:
    """Turns share a sequence for as long as each prompt begins with all the tokens before it."""
    sequences: list[Packed] = []
    before: list[int] = []
    for prompt, target in turns:
        ids = prompt + target
        packed = np.array(ids, np.int32)
        packed[max(len(prompt), 1) :] |= TARGET
        if before and prompt[: len(before)] == before:
            packed[: len(before)] = sequences.pop()
        sequences.append(packed)
        before = ids
    return sequences
