"""`eval`: the tuned model beside its base, one in memory at a time."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from truetune.data.prepare import prepare
from truetune.data.reading import Reader
from truetune.data.rows import Row
from truetune.data.sources import open_source
from truetune.doctor.rows import TokenRows, check_overlap, check_rows, within
from truetune.engine.generation import Answer
from truetune.engine.predictor import Predictor
from truetune.findings import Finding, UsageError
from truetune.kinds import COUNT
from truetune.options import flag
from truetune.progress import Choice, Report
from truetune.training.journal import Journal
from truetune.training.using import answering, keepsakes
from truetune.training.using.kit import READING, Kit
from truetune.training.using.proof import speed_up_losses
from truetune.training.using.scores import Marker, Pattern, class_scores, compiled

Scores = dict[str, Any]
AnswerTest = Callable[[Predictor, np.ndarray | None], Scores]
"""Is given the likeliest token at each of the rows' targets, where that is known."""


def evaluate(
    kit: Kit, data: Any, pattern: Pattern | None, max_new_tokens: int | None, limit: int | None
) -> dict[str, Scores]:
    compiled(pattern)  # a wrong one is refused before the slow work
    if kit.options.task != "chat" and (pattern, max_new_tokens) != (None, None):
        raise UsageError(
            "This run gives no answers to compare. Leave --answer-pattern and --max-new-tokens out."
        )
    kit.require_base()
    journal = Journal(Report(), kit.observer)
    rows = _held_out(kit) if data is None else _read(kit, data, journal)
    if limit is not None:
        rows = _sample(rows, COUNT.take("--limit", limit), kit.options.seed)
    chats = kit.options.task == "chat"
    test = _answer_test(kit, rows, pattern, max_new_tokens, journal) if chats else None

    def scores(predictor: Predictor) -> Scores:
        if kit.labels:
            return _classes(kit, rows, predictor)
        losses, guesses = _loss(kit, rows, predictor)
        return losses | (test(predictor, guesses) if test else {})

    with closing(kit.tuned()) as predictor:
        tuned, vocab_size = scores(predictor), predictor.vocab_size
    with closing(kit.base(vocab_size)) as predictor:
        return {"base": scores(predictor), "tuned": tuned}


def _held_out(kit: Kit) -> list[Row]:
    for name in kit.given.keys() & READING:
        raise UsageError(f"{flag(name)} has no effect on the held-out rows. Give DATA too.")
    if rows := keepsakes.held_out(kit.run.folder).rows:
        return rows
    raise UsageError(f"{kit.run.folder} has no held-out rows. Give DATA to evaluate on.")


def _read(kit: Kit, data: Any, journal: Journal) -> list[Row]:
    kit.observer.stage("Reading the data")
    source = open_source(data)
    options = kit.options_for(source, Reader)
    prepared = prepare(kit.run.checkpoint, source, options, kit.vocabulary, kit.labels)
    rows, trained = prepared.whole, keepsakes.held_out(kit.run.folder).train_keys
    journal.chose([choice for choice in prepared.choices if choice.name == "columns"])
    journal.require(prepared.findings)
    blocks = (TokenRows(*block) for block in rows.blocks())
    journal.require(
        check_rows(
            blocks,
            [within(max(kit.vocabulary.rows, len(kit.vocabulary.tokenizer)))],
            prepared.where,
        )
    )
    fix = "To judge the model, evaluate on rows that it was not trained on."
    overlap = check_overlap(trained, rows.keys, rows.numbers, prepared.where)
    journal.record(replace(finding, severity="warning", fix=fix) for finding in overlap)
    return rows.take(range(len(rows)))


def _sample(rows: list[Row], count: int, seed: int) -> list[Row]:
    """At random, since files are often sorted."""
    numbers = np.unique([row.number for row in rows])
    chosen = set(np.random.default_rng(seed).permutation(numbers)[:count].tolist())
    return [row for row in rows if row.number in chosen]


def _loss(kit: Kit, rows: list[Row], predictor: Predictor) -> tuple[Scores, np.ndarray | None]:
    kit.observer.stage("Measuring the loss")
    predictor.make_ready(max(len(row.ids) for row in rows))
    speed_up_losses(predictor, rows)
    losses, guesses = predictor.losses_and_guesses(rows)
    answering.require_finite(predictor, losses)
    count = len({row.number for row in rows})
    return {"rows": count, "targets": len(losses), "loss": float(losses.mean())}, guesses


def _classes(kit: Kit, rows: list[Row], predictor: Predictor) -> Scores:
    kit.observer.stage(f"Classifying {len(rows):,} rows")
    log_chances = answering.classify(predictor, [row.ids[:-1] for row in rows])
    true = [row.ids[-1] for row in rows]
    pairs = zip(true, log_chances.argmax(1), strict=True)
    loss = float(-log_chances[range(len(rows)), true].mean())
    scores = class_scores([(kit.labels[a], kit.labels[b]) for a, b in pairs])
    return {"rows": len(rows), "loss": loss, **scores}


def _answer_test(
    kit: Kit, rows: list[Row], pattern: Pattern | None, max_new_tokens: int | None, journal: Journal
) -> AnswerTest | None:
    whole = kit.prompter.form if kit.options.train_on == "all" else None
    if not (questions := answering.questions(rows, kit.stops, whole)):
        return None
    text = partial(answering.decoded, kit.vocabulary)
    references = [text(each.prompt, each.reference) for each in questions]
    marker = Marker(references, kit.reader, kit.run.record.get("labels", []), pattern)
    cap = answering.token_cap(max_new_tokens, max(len(each.reference) + 1 for each in questions))
    why = "as given" if max_new_tokens else "from the longest true answer"
    journal.chose([Choice("max_new_tokens", cap, why)])
    if marker.unmatched:
        journal.record([_unmatched(marker.unmatched, len(questions))])

    def is_lost(index: int, tokens: list[int]) -> bool:
        return marker.is_lost(index, text(questions[index].prompt, tokens))

    def test(predictor: Predictor, guesses: np.ndarray | None) -> Scores:
        answers = [Answer(q.prompt, cap, partial(is_lost, at)) for at, q in enumerate(questions)]
        left = [
            each
            for each, q in zip(answers, questions, strict=True)
            if guesses is None
            or not each.follow(guesses[q.targets].tolist(), q.reference, kit.stops)
        ]
        if left:
            kit.observer.stage(f"Generating {len(left):,} of {len(answers):,} answers")
            heard = answering.progress(kit.observer, len(left))
            answering.answer(predictor, left, kit.vocabulary.context, heard=heard)
        texts = [text(each.prompt, each.said) for each in answers]
        scores = marker.scores(texts, [each.stopped for each in answers])
        return scores | {"cut_off": sum(each.cut_off for each in answers)}

    return test


def _unmatched(count: int, answers: int) -> Finding:
    return Finding(
        code="pattern-unmatched",
        severity="warning",
        message=f"--answer-pattern finds nothing in {count:,} of {answers:,} true answers, which "
        "are left out of the exact match.",
        fix="Widen the pattern.",
    )
