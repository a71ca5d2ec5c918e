"""Checks over token rows, whoever made them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truetune.findings import Finding, Severity

Integers = NDArray[np.integer[Any]]
Flags = NDArray[np.bool_]
Where = Callable[[int], str]
SHOWN = 5


@dataclass(frozen=True, eq=False)
class TokenRows:
    """Rows laid end to end, without padding. None is empty."""

    ids: Integers
    is_target: Flags
    """Aligned with the ids: the token is predicted from those before it."""
    lengths: Integers
    numbers: Integers
    """By which a finding names each row."""

    @cached_property
    def starts(self) -> Integers:
        return np.cumsum(self.lengths) - self.lengths

    @cached_property
    def targets(self) -> Flags:
        """A row's first token has no context, so it is never a target."""
        targets = self.is_target.copy()
        targets[self.starts] = False
        return targets

    def having(self, tokens: Flags) -> Flags:
        """For each row, whether any of its tokens is flagged."""
        return np.logical_or.reduceat(tokens, self.starts)


@dataclass(frozen=True)
class Rule:
    """Something that no row may do."""

    code: str
    broken: Callable[[TokenRows], Flags]
    what: str
    """Completes "3 of 100 rows ..."."""
    fix: str
    severity: Severity = "error"


def has_targets() -> Rule:
    return Rule(
        "no-targets",
        lambda rows: ~rows.having(rows.targets),
        "have no token to train on",
        "Give each row an answer, with labels other than -100.",
    )


def fits(max_length: int) -> Rule:
    return Rule(
        "answer-truncated",
        lambda rows: rows.lengths > max_length,
        f"are longer than the limit of {max_length:,} tokens",
        "Raise the limit on a row's length, or leave these rows out.",
    )


def ends(stop_ids: Sequence[int], severity: Severity = "error") -> Rule:
    """A row's last answer must train a stop token. White space may follow that."""

    def broken(rows: TokenRows) -> Flags:
        stops = np.isin(rows.ids, stop_ids) & rows.targets
        places = np.arange(len(rows.ids), dtype=np.int32)
        last_stop, last_target = (
            np.maximum.reduceat(np.where(flags, places, -2), rows.starts)
            for flags in (stops, rows.targets)
        )
        return (last_target >= 0) & ((last_stop < 0) | (last_stop < last_target - 1))

    return Rule(
        "stop-token-untrained",
        broken,
        "do not train a stop token at the end of their answer, so the model will not learn to stop",
        f"End each answer with one of the tokens {list(stop_ids)}, and give that token a label.",
        severity,
    )


def starts_once(start_id: int) -> Rule:
    def broken(rows: TokenRows) -> Flags:
        second = np.minimum(rows.starts + 1, len(rows.ids) - 1)
        both = (rows.ids[rows.starts] == start_id) & (rows.ids[second] == start_id)
        return both & (rows.lengths > 1)

    return Rule(
        "start-token-doubled",
        broken,
        "begin with the start token twice, where a prompt at inference has it once",
        "Tokenise text that already has a template applied with add_special_tokens=False.",
    )


def within(vocab_size: int) -> Rule:
    return Rule(
        "token-untrained",
        lambda rows: rows.having((rows.ids < 0) | (rows.ids >= vocab_size)),
        f"hold a token id outside the model's {vocab_size:,} embedding rows",
        "Tokenise the rows with this model's own tokenizer.",
    )


def trains_no_padding(pad_id: int) -> Rule:
    """One trained pad token may be an end token. Three in a row, at a row's edge, are filler."""

    def broken(rows: TokenRows) -> Flags:
        filler = (rows.ids == pad_id) & rows.targets
        edges = np.stack([rows.starts + 1, rows.starts + rows.lengths - 3])
        runs = np.clip(edges[..., None] + np.arange(3), 0, len(filler) - 1)
        return filler[runs].all(-1).any(0) & (rows.lengths > 3)

    return Rule(
        "loss-on-padding",
        broken,
        "train on their padding",
        "Leave the padding out, mark it in attention_mask, or give it the label -100.",
    )


def check_rows(blocks: Iterable[TokenRows], rules: Sequence[Rule], where: Where) -> list[Finding]:
    """One finding for each rule that any row breaks."""
    numbers: list[Integers] = []
    culprits: list[list[Integers]] = [[] for _ in rules]
    for rows in blocks:
        numbers.append(rows.numbers)
        for rule, found in zip(rules, culprits, strict=True):
            found.append(rows.numbers[rule.broken(rows)])
    findings = []
    for rule, found in zip(rules, culprits, strict=True):
        if len(broken := np.unique(np.concatenate(found)) if found else np.empty(0, int)):
            total = len(np.unique(np.concatenate(numbers)))
            findings.append(
                Finding(
                    code=rule.code,
                    severity=rule.severity,
                    message=f"{len(broken):,} of {total:,} rows {rule.what}.",
                    evidence=_evidence(broken, where),
                    fix=rule.fix,
                )
            )
    return findings


def repeats(keys: Integers) -> Flags:
    """Rows that equal an earlier one. Equal rows have equal `keys`."""
    repeated = np.ones(len(keys), bool)
    repeated[np.unique(keys, return_index=True)[1]] = False
    return repeated


def check_duplicates(keys: Integers, numbers: Integers, where: Where) -> list[Finding]:
    repeated = repeats(keys)
    if not repeated.any():
        return []
    values, counts = np.unique(keys, return_counts=True)
    most = int(counts.max())
    message = f"{repeated.sum():,} of {len(keys):,} rows repeat an earlier row."
    if dominant := 2 * most > len(keys):
        commonest = where(int(numbers[np.argmax(keys == values[counts.argmax()])]))
        message += f" One row, {commonest}, makes up {most / len(keys):.0%} of the data."
    return [
        Finding(
            code="duplicate-rows",
            severity="warning" if dominant or repeated.mean() > 0.1 else "note",
            message=message,
            evidence=_evidence(numbers[repeated], where) | {"most_copies": most},
            fix="Remove the copies, unless they are meant to give those rows more weight.",
        )
    ]


def check_overlap(
    train_keys: Integers, eval_keys: Integers, eval_numbers: Integers, where: Where
) -> list[Finding]:
    shared = np.isin(eval_keys, train_keys)
    if not shared.any():
        return []
    return [
        Finding(
            code="eval-overlaps-train",
            severity="error" if shared.mean() > 0.5 else "warning",
            message=f"{shared.sum():,} of {len(shared):,} evaluation rows are also training rows, "
            "so the evaluation loss will look better than it is.",
            evidence=_evidence(eval_numbers[shared], where),
            fix="Take these rows out of one of the sets, or hold out a share with --eval 0.05.",
        )
    ]


def _evidence(numbers: Integers, where: Where) -> dict[str, Any]:
    return {"rows": len(numbers), "first": [where(int(number)) for number in numbers[:SHOWN]]}
