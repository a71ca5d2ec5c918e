"""A run's model, loaded to answer."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from threading import RLock
from typing import Any

import numpy as np

from truetune.data.examples import BadRow, Chat, Message
from truetune.data.messages import read_messages, read_tools, text_of
from truetune.data.prompts import PromptReader, TooLong, last_words
from truetune.data.sources import Source, open_source
from truetune.data.tally import Account, Tally
from truetune.engine.generation import Answer
from truetune.engine.predictor import Predictor
from truetune.findings import Finding, UsageError
from truetune.progress import Choice
from truetune.training.using import answering
from truetune.training.using.kit import Kit

WINDOW = 2048
"""Rows that are answered together, in whichever order shares the most."""
MOST_TOKENS_KEPT, ROW_COST = 10**7, 64
"""Up to this, the rows that were checked are not read and tokenised again."""
Prediction = dict[str, Any]
Asked = tuple[int, str, np.ndarray | BadRow]
"""A row's number, its words, and its prompt or what is wrong with it."""


class Tuned:
    """What `truetune.load` gives. The weights are loaded when they are first needed."""

    def __init__(self, kit: Kit) -> None:
        self._kit = kit
        self._chatting = False
        self._lent = False
        """The caller has the model and may change it, so nothing that it computed is kept."""
        self._loaded: Predictor | None = None
        self._turn = RLock()
        """Answering swaps the model's layers, so a server's threads must take turns."""

    @property
    def _predictor(self) -> Predictor:
        with self._turn:
            self._loaded = self._loaded or self._kit.tuned()
            return self._loaded

    @property
    def model(self) -> Any:
        """The peft or transformers model. Its own `generate` stops on the run's stop tokens."""
        with self._turn:
            if not self._lent:
                self._predictor.keep_stock()
            self._lent = True
        return self._predictor.model

    @property
    def tokenizer(self) -> Any:
        return self._kit.vocabulary.tokenizer

    @property
    def labels(self) -> list[str]:
        """A classifier's; otherwise none."""
        return self._kit.labels

    def begin_chat(self) -> None:
        """Loads the weights now, and not after the first question."""
        self._require_answers()
        self._chatting, _ = True, self._predictor

    def _require_answers(self) -> None:
        if self.labels:
            raise UsageError("A classifier cannot chat. Use: truetune predict RUN DATA")

    @property
    def converses(self) -> bool:
        """Whether its format has turns, and is not just text to continue."""
        return self._kit.options.task == "chat" and self._kit.options.chat_template != "none"

    def chat(
        self,
        prompt: str | list[dict[str, Any]],
        *,
        tools: list[dict[str, Any]] | None = None,
        max_new_tokens: int | None = None,
        on_text: Callable[[str], object] | None = None,
    ) -> str:
        """The greedy answer to a text or to messages. `on_text` hears each piece as it comes."""
        self._require_answers()
        cap, vocabulary = self._cap(max_new_tokens), self._kit.vocabulary
        try:
            alone = isinstance(prompt, str)
            messages = [Message("user", text_of(prompt))] if alone else read_messages(prompt)
            ids = self._kit.prompter.tokens(Chat(messages, read_tools(tools)))
        except BadRow as problem:
            raise UsageError(f"The prompt {problem}.") from None
        told = ""

        def tell(text: str) -> None:
            nonlocal told
            if on_text and len(text) > len(told):
                on_text(text[len(told) :])
                told = text

        def hear(tokens: list[int]) -> bool:
            # The last character may still lack some of its bytes.
            tell(answering.decoded(vocabulary, ids, tokens).rstrip("\ufffd"))
            return False

        reply = Answer(ids, cap, hear if on_text else None)
        with self._turn:
            next_turn, self._chatting = self._chatting and not self._lent, True
            answering.answer(self._predictor, [reply], vocabulary.context, next_turn=next_turn)
        tell(text := answering.decoded(vocabulary, ids, reply.said))
        self._mention_cut_off(int(reply.cut_off), reply.cap)
        return text

    def predict(self, data: Any, *, max_new_tokens: int | None = None) -> list[Prediction]:
        """For each row, in order. A blank row in memory keeps its place, with an error."""
        return list(self.predictions(data, max_new_tokens=max_new_tokens))

    def predictions(self, data: Any, *, max_new_tokens: int | None = None) -> Iterator[Prediction]:
        """The same as they come. Every row is checked before this returns."""
        cap, source = self._cap(max_new_tokens), open_source(data)
        self._kit.observer.stage("Reading the data")
        options = self._kit.options_for(source, PromptReader)
        reader, tally, count = PromptReader(options), Tally(), 0
        kept, tokens = list[Asked](), 0
        for count, words, prompt in self._asked(reader, source):
            tokens += ROW_COST + (0 if isinstance(prompt, BadRow) else len(prompt))
            if tokens <= MOST_TOKENS_KEPT:
                kept.append((count, words, prompt))
            dropped = isinstance(prompt, TooLong) and options.overlong == "drop"
            if isinstance(prompt, BadRow) and not dropped:
                tally.add("unreadable", count, str(prompt))
        Account(tally, count, reader.places.where, options).refuse_unreadable()
        self._mention_columns(reader.shapes[0].columns)
        rows = iter(kept) if len(kept) == count else self._asked(PromptReader(options), source)
        said = self._windows(rows, count, cap)
        return _with_blanks(said, reader.places.positions, source) if _in_memory(source) else said

    def _mention_columns(self, columns: dict[str, str]) -> None:
        """As --columns takes them. Lines of text have none."""
        role = "text" if self.labels or self._kit.options.task == "text" else "prompt"
        named = {role if each == "prompt" else each: name for each, name in columns.items()}
        if named:
            self._kit.observer.chose([Choice("columns", named, "what the model reads")])

    def _asked(self, reader: PromptReader, source: Source) -> Iterator[Asked]:
        for number, example in reader.examples(source):
            words = ""
            try:
                if isinstance(example, BadRow):
                    raise example
                words = last_words(example)
                yield number, words, self._kit.prompter.tokens(example)
            except BadRow as problem:
                yield number, words, problem

    def _windows(self, rows: Iterator[Asked], count: int, cap: int) -> Iterator[Prediction]:
        cut_off, _ = 0, self._predictor  # its loading is announced before the first rows
        while window := list(islice(rows, WINDOW)):
            self._kit.observer.stage(f"Rows {window[0][0]:,} to {window[-1][0]:,} of {count:,}")
            prompts = [prompt for *_, prompt in window if not isinstance(prompt, BadRow)]
            results = self._classes(prompts) if self.labels else self._answers(prompts, cap)
            for number, words, prompt in window:
                bad = isinstance(prompt, BadRow)
                result = {"error": f"The row {prompt}."} if bad else next(results)
                cut_off += result.get("finished") is False
                yield {"row": number, "input": words, **result}
        self._mention_cut_off(cut_off, cap)

    def _classes(self, texts: list[np.ndarray]) -> Iterator[Prediction]:
        with self._turn:
            log_chances = answering.classify(self._predictor, texts)
        for chances in np.exp(log_chances):
            by_label = dict(zip(self.labels, chances.tolist(), strict=True))
            yield {"label": self.labels[chances.argmax()], "probabilities": by_label}

    def _answers(self, prompts: list[np.ndarray], cap: int) -> Iterator[Prediction]:
        answers = [Answer(prompt, cap) for prompt in prompts]
        heard = answering.progress(self._kit.observer, len(answers))
        with self._turn:
            answering.answer(self._predictor, answers, self._kit.vocabulary.context, heard=heard)
        for each in answers:
            reasoning, words = "", answering.decoded(self._kit.vocabulary, each.prompt, each.said)
            if self.converses:
                reasoning, words = self._kit.reader.split(words)
            thought = {"reasoning": reasoning} if reasoning else {}
            yield {"answer": words, **thought, "finished": each.stopped}

    def _cap(self, given: int | None) -> int:
        if self.labels and given is not None:
            raise UsageError("A classifier gives labels, not answers. Leave --max-new-tokens out.")
        if given is None and self._kit.options.task != "chat":
            return answering.TEXT_CAP
        return answering.token_cap(given, self._kit.run.record["longest_answer"])

    def _mention_cut_off(self, count: int, cap: int) -> None:
        if count and self._kit.options.task == "chat":
            self._kit.observer.found(
                Finding(
                    code="answer-cut-off",
                    severity="note",
                    message=f"{count:,} of the answers did not stop within {cap:,} tokens.",
                    fix="Raise --max-new-tokens. A model that never stops needs more training.",
                )
            )


def _in_memory(source: Source) -> bool:
    return len(source.parts) == 1 and source.parts[0].digest is None


def _with_blanks(
    said: Iterator[Prediction], positions: Sequence[int], source: Source
) -> Iterator[Prediction]:
    """The caller pairs these with its own rows, which a gap would shift."""
    taken = Counter(positions)
    blank = {"row": 0, "input": "", "error": "The row is blank."}
    results = (
        result
        for position, _ in source.parts[0].read(set())
        for result in (islice(said, taken[position]) if position in taken else [blank])
    )
    for number, result in enumerate(chain(results, said), 1):  # its end tells of any cut off
        yield result | {"row": number}
