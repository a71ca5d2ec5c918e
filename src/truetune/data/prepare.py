"""DATA to token rows with targets: the package's way in."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from truetune.data.build import Built, build
from truetune.data.choices import data_choices
from truetune.data.rows import Row
from truetune.data.setup import Setup
from truetune.data.shapes import IGNORED
from truetune.data.sources import Source, open_source
from truetune.data.split import FEWEST_ROWS, default_share, held_out
from truetune.data.store import Rows
from truetune.data.tally import Account
from truetune.data.turns import ChatFormat
from truetune.data.vocabulary import Vocabulary
from truetune.findings import Finding, Stopped, UsageError, errors
from truetune.options import Options
from truetune.progress import Choice, ShownRow

__all__ = ["Prepared", "Rows", "prepare"]


@dataclass(kw_only=True)
class Prepared:
    train: Rows
    eval: Rows
    whole: Rows
    """All of DATA, before any share was held out."""
    task: str
    labels: list[str]
    """A classifier's classes, in the order of its outputs."""
    tokenizer: Any
    vocab_size: int
    """The embedding rows that are needed."""
    new_token_ids: list[int]
    """Tokens that the chat template adds, whose rows must be trained."""
    special_token_ids: list[int]
    """Special and added tokens that occur in the rows."""
    stop_token_ids: list[int]
    max_length: int
    fingerprint: str
    findings: list[Finding]
    choices: list[Choice]
    form: ChatFormat | None
    """The format in which chats were rendered. None for text and ready tokens."""
    built: Built

    def where(self, number: int) -> str:
        return self.built.places.where(number)

    def shown(self) -> Iterator[ShownRow]:
        """In the data's order. If rows stop the job, it raises `Stopped` after the others."""
        for unit in range(len(self.whole)):
            yield from map(self.show, self.whole.take([unit]))
        if errors(self.findings):
            raise Stopped(*self.findings)

    def show(self, row: Row) -> ShownRow:
        ids, flags = row.ids.tolist(), [False, *row.is_target[1:].tolist()]
        decode = self.tokenizer.backend_tokenizer.decode
        if row.labelled:
            *ids, index = ids
            labels = [IGNORED] * (len(ids) - 1) + [index]
            return ShownRow(
                row.number, ids, labels, [(decode(ids, False), False)], self.labels[index]
            )
        pieces, at = [], 0
        for trained, run in groupby(flags):
            end = at + len(list(run))
            # Decoding drops a leading space, so each run is decoded after the token before it.
            lead = ids[max(at - 1, 0) : at]
            pieces.append((decode(lead + ids[at:end], False)[len(decode(lead, False)) :], trained))
            at = end
        labels = [i if trained else IGNORED for i, trained in zip(ids, flags, strict=True)]
        return ShownRow(row.number, ids, labels, pieces)

    def save_tokenizer(self, folder: Path) -> None:
        """With the chat template, into which its arguments are written."""
        self.tokenizer.save_pretrained(folder)


def prepare(
    model: str,
    data: Any,
    options: Options,
    vocabulary: Vocabulary | None = None,
    labels: Sequence[str] = (),
) -> Prepared:
    """Loads the model's tokenizer and config, and never its weights."""
    source = open_source(data)
    given = options.eval
    off = isinstance(given, str) and given.lower() == "none"
    apart = (
        source.validation if given is None else None if off or isinstance(given, float) else given
    )
    sources = [source] if apart is None else [source, open_source(apart)]
    setup = Setup(model, source, options, vocabulary, labels)
    built = build(setup, sources)
    store, facts, vocabulary = built.store, built.facts, setup.vocabulary

    account = Account(built.tally, len(store.positions), built.places.where, setup.options)
    account.refuse_unreadable()
    findings = [*account.findings(setup.max_length, vocabulary.context), *_left_out(source)]
    whole, held = (Rows(store, u) for u in np.split(np.arange(len(store.keys)), [facts.units]))
    if not len(whole):
        raise Stopped(*findings, *([] if errors(findings) else [_nothing_left(findings)]))

    train, choices = whole, list(data_choices(setup, built))
    if apart is None and not off:
        train, held, choice = _split(whole, given, options.seed)
        choices.append(choice)
    elif given is None:
        named = apart if isinstance(data, str | os.PathLike) else None
        choices.append(Choice("eval", named, "the dataset's validation split"))

    stops = setup.stops(facts.thinks)
    if saved := setup.saved_form(facts.thinks):
        vocabulary.tokenizer.chat_template = saved.template.text
    fingerprint = hashlib.sha256(train.units.tobytes())
    fingerprint.update(facts.undated.encode() or store.keys.tobytes())
    fingerprint.update("\0".join(facts.labels).encode())
    new = sorted({*vocabulary.new_ids, *(i for i in facts.special_ids if i >= vocabulary.rows)})
    return Prepared(
        train=train,
        eval=held,
        whole=whole,
        task=setup.task,
        labels=facts.labels,
        tokenizer=vocabulary.tokenizer,
        vocab_size=max(vocabulary.rows, len(vocabulary.tokenizer) if new else 0),
        new_token_ids=new,
        special_token_ids=facts.special_ids,
        stop_token_ids=[vocabulary.id(token) for token in stops],
        max_length=setup.max_length,
        fingerprint=fingerprint.hexdigest()[:32],
        findings=findings,
        choices=choices,
        form=saved if setup.is_chat else None,
        built=built,
    )


def _split(whole: Rows, given: float | None, seed: int) -> tuple[Rows, Rows, Choice]:
    share = given or default_share(len(whole))
    held = held_out(whole.keys, share, seed) if share else np.zeros(len(whole), bool)
    if whole.store.labelled:
        held &= np.isin(whole.classes, whole.classes[~held])  # each class needs a row to learn from
    if held.any():
        why = f"{held.sum():,} seeded rows, none of which is also trained on"
        choice = Choice("eval", share, why)
    elif given:
        raise UsageError(
            f"--eval {given} cannot hold out a row: there are too few different ones. Give a "
            "larger share, a file or none."
        )
    else:
        why = "the rows repeat too often" if share else f"under {FEWEST_ROWS} rows, all are needed"
        choice = Choice("eval", "none", why)
    return Rows(whole.store, whole.units[~held]), Rows(whole.store, whole.units[held]), choice


def _left_out(source: Source) -> Iterator[Finding]:
    if source.left_out:
        yield Finding(
            code="files-left-out",
            severity="warning",
            message=f"{len(source.left_out):,} files in {source.name} are not trained on: they are "
            "named as test rows, or are of another kind than the rest.",
            evidence={"files": len(source.left_out), "first": list(source.left_out[:5])},
            fix="To choose the files yourself, give a glob as the data.",
        )


def _nothing_left(findings: list[Finding]) -> Finding:
    return Finding(
        code="no-targets",
        severity="error",
        message="No row is left to train on.",
        fix=findings[0].fix if findings else "Give data with at least two tokens in a row.",
    )
