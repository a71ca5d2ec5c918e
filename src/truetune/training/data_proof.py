"""The first stage of proof: what can be known from the token rows, before any weight is loaded."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from unicodedata import normalize

import numpy as np

from truetune.data.prepare import Prepared
from truetune.doctor import rows as doctor
from truetune.findings import Finding

BINS = 20
IMBALANCE = 0.9
"""The share of the commonest class past which accuracy says little."""


def prove_data(prepared: Prepared) -> list[Finding]:
    """What preparing the data found, and what the finished rows show."""
    train, held, where = prepared.train, prepared.eval, prepared.where
    blocks = (doctor.TokenRows(*block) for rows in (train, held) for block in rows.blocks())
    found = [
        *doctor.check_rows(blocks, _rules(prepared), where),
        *doctor.check_duplicates(train.keys, train.numbers, where),
        *doctor.check_overlap(train.keys, held.keys, held.numbers, where),
        *_check_classes(prepared.built.tally.classes, bool(prepared.labels)),
    ]
    known = {finding.code for finding in prepared.findings if finding.severity == "error"}
    return [*prepared.findings, *(finding for finding in found if finding.code not in known)]


def _rules(prepared: Prepared) -> list[doctor.Rule]:
    tokenizer = prepared.tokenizer
    rules = [doctor.fits(prepared.max_length), doctor.within(prepared.vocab_size)]
    if prepared.task == "classify":
        return rules
    rules.insert(0, doctor.has_targets())
    if prepared.task == "chat":
        # Ready token ids may be meant to run on, as windows of text do.
        severity: Any = "error" if prepared.form else "warning"
        rules.append(doctor.ends(prepared.stop_token_ids, severity))
    if tokenizer.bos_token_id is not None:
        rules.append(doctor.starts_once(tokenizer.bos_token_id))
    pads = (tokenizer.pad_token_id, tokenizer.eos_token_id)
    if (pad := next((i for i in pads if i is not None), None)) is not None:
        rules.append(doctor.trains_no_padding(pad))
    return rules


def _check_classes(classes: dict[str, int], classifier: bool) -> Iterator[Finding]:
    if not classes:
        return
    spellings = defaultdict(list)
    for label in classes:
        spellings[normalize("NFKC", label).casefold().strip(" .")].append(label)
    if alike := [labels for labels in spellings.values() if len(labels) > 1]:
        yield Finding(
            code="labels-inconsistent",
            severity="warning",
            message=f"The labels {alike[0]} differ only in spelling, yet count as different.",
            evidence={"groups": len(alike), "first": alike[: doctor.SHOWN]},
            fix="Spell each class in one way.",
        )
    label = max(classes, key=classes.__getitem__)
    share = classes[label] / sum(classes.values())
    if share > IMBALANCE:
        yield Finding(
            code="classes-unbalanced",
            severity="error" if classifier and len(classes) == 1 else "warning",
            message=f"{share:.0%} of the rows have the label {label!r}, so a model that always "
            "gives it will seem to do well.",
            evidence={"classes": len(classes), "commonest": label, "share": round(share, 4)},
            fix="Add rows of the other classes, or judge the model by F1 and not by accuracy.",
        )


def describe(prepared: Prepared) -> dict[str, Any]:
    """Figures on the training rows, fit for JSON."""
    train, tally, lengths = prepared.train, prepared.built.tally, prepared.train.lengths
    low, median, p95, high = np.quantile(lengths, [0, 0.5, 0.95, 1], method="nearest").tolist()
    width = -(-(high - low + 1) // BINS)
    counts, edges = np.histogram(lengths, np.arange(low, high + width + 1, width))
    figures = {
        "rows": len(train),
        "eval_rows": len(prepared.eval),
        "sequences": len(lengths),
        "tokens": train.tokens,
        "targets": train.targets,
        "lengths": {"min": low, "median": median, "p95": p95, "max": high},
        "length_histogram": {"edges": edges.tolist(), "counts": counts.tolist()},
        "overlong": tally.counts.get("overlong", 0),
        "duplicates": int(doctor.repeats(train.keys).sum()),
        "eval_overlap": int(np.isin(prepared.eval.keys, train.keys).sum()),
        "empty_answers": tally.counts.get("empty", 0),
    }
    if tally.classes:
        figures["classes"] = dict(sorted(tally.classes.items(), key=lambda item: -item[1]))
    return figures
