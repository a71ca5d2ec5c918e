"""Prompts to answers, as text."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from truetune.data.examples import BadRow
from truetune.data.rows import Row
from truetune.data.templated import found_turns
from truetune.data.turns import ChatFormat
from truetune.data.vocabulary import Vocabulary
from truetune.engine.generation import Answer
from truetune.engine.predictor import Predictor, Progress
from truetune.findings import Finding, Stopped
from truetune.kinds import COUNT
from truetune.progress import Observer
from truetune.training.using import proof

LEAST_CAP, MOST_CAP = 64, 4096
TEXT_CAP = 256
SECONDS_OF_SILENCE = 20


@dataclass(frozen=True)
class Question:
    """An answer in a token row, and all that comes before it."""

    number: int
    prompt: np.ndarray
    reference: list[int]
    """Without its stop token."""
    targets: slice
    """Its place among all the rows' targets; none, if it was tokenised anew."""


def questions(
    rows: Sequence[Row], stops: Sequence[int], trained_whole: ChatFormat | None
) -> list[Question]:
    """Each run of targets is an answer, unless whole chats in this format were targets."""
    found, at = [], 0
    for row in rows if trained_whole is None else _by_answer(rows, trained_whole):
        edges = np.flatnonzero(np.diff(row.is_target[1:], prepend=False, append=False)) + 1
        for start, end in edges.reshape(-1, 2):
            said = row.ids[start : end - (row.ids[end - 1] in stops)]
            targets = slice(at, at := at + end - start) if trained_whole is None else slice(0)
            found.append(Question(row.number, row.ids[:start], said.tolist(), targets))
    return found


def _by_answer(rows: Sequence[Row], form: ChatFormat) -> list[Row]:
    vocabulary, found = form.vocabulary, []
    for row in rows:
        try:
            turns = found_turns(decoded(vocabulary, [], row.ids.tolist()), form.marks)
        except BadRow:  # the format does not mark its answers
            continue
        for turn in turns:
            prompt = np.array(vocabulary.encode([turn.prompt])[0], np.int32)
            target = vocabulary.encode([turn.target], continuing=True)[0]
            found.append(replace(Answer(prompt, 0).as_row(target), number=row.number))
    return found


def decoded(vocabulary: Vocabulary, prompt: Sequence[int] | np.ndarray, tokens: list[int]) -> str:
    """Decoding drops a leading space, so the tokens are decoded after the prompt's last."""
    decode, lead = vocabulary.tokenizer.backend_tokenizer.decode, [int(i) for i in prompt[-1:]]
    text, before = decode(lead + tokens, False), decode(lead, False)
    return text.removeprefix(before) if text.startswith(before) else decode(tokens, False)


def token_cap(given: int | None, longest_answer: int) -> int:
    if given is None:
        return min(max(2 * longest_answer, LEAST_CAP), max(MOST_CAP, longest_answer))
    return int(COUNT.take("--max-new-tokens", given))


def answer(
    predictor: Predictor,
    answers: Sequence[Answer],
    context: int,
    *,
    next_turn: bool = False,
    heard: Progress | None = None,
) -> None:
    """Fills them in, the quickest way that is proved for this model.

    With `next_turn` there is one, whose prompt may well begin as the last one's did.
    """
    for each in answers:
        each.cap = max(1, min(each.cap, context - len(each.prompt)))
    longest = max(len(each.prompt) + each.cap for each in answers)
    predictor.make_ready(2 ** longest.bit_length() if next_turn else longest)  # a chat grows
    if predictor.folds is None:
        proof.speed_up_layers(predictor, answers)
    if next_turn and predictor.turn_way is None:
        proof.speed_up_turns(predictor, answers[0])
    if predictor.way is None and len(answers) > 1:
        proof.speed_up_answers(predictor, answers)
    predictor.generate(answers, predictor.turn_way if next_turn else None, heard)
    require_finite(predictor, [each.losses[-1] for each in answers])


def progress(observer: Observer, total: int) -> Progress:
    """Says now and then how far a long wait has come."""
    done, said = 0, time.monotonic()

    def heard(count: int) -> None:
        nonlocal done, said
        done += count
        if done < total and time.monotonic() - said >= SECONDS_OF_SILENCE:
            observer.stage(f"{done:,} of {total:,} answered")
            said = time.monotonic()

    return heard


def classify(predictor: Predictor, texts: Sequence[np.ndarray]) -> np.ndarray:
    predictor.make_ready(max(map(len, texts)))
    if predictor.way is None and len(texts) > 1:
        proof.speed_up_classes(predictor, texts)
    require_finite(predictor, log_chances := predictor.classify(texts))
    return log_chances


def require_finite(predictor: Predictor, values: Sequence[float] | np.ndarray) -> None:
    if not np.isfinite(values).all():
        precision = predictor.machine.precision
        raise Stopped(
            Finding(
                code="activation-overflow",
                severity="error",
                message=f"The model's outputs are not finite in {precision}.",
                fix="Its weights are damaged." if precision == "fp32" else "Pass --precision fp32.",
            )
        )
