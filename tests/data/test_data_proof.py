"""Each proof on the data fires when what it guards is broken, and only then."""

import json

import pytest

import tiny
from truetune.data import encoding, store, turns
from truetune.training.data_proof import describe, prove_data

ROWS = [{"question": f"Say {n}", "answer": str(n)} for n in range(60)]


def codes(ready):
    return [(finding.code, finding.severity) for finding in prove_data(ready)]


def ids(*tokens, prompt=1):
    return {"input_ids": list(tokens), "labels": [-100] * prompt + list(tokens[prompt:])}


def test_sound_data_gives_no_finding(prepared):
    assert codes(prepared(ROWS)) == []
    assert codes(prepared([{"text": "A window of text has no end"}], max_length=8)) == []
    assert codes(prepared([{"input_ids": [5, 6, 7]}])) == []


def test_answers_that_lose_their_end_token(prepared, monkeypatch):
    monkeypatch.setattr(turns.ChatFormat, "_ended", lambda _, answer, target: answer.content)
    assert codes(prepared(ROWS)) == [("stop-token-untrained", "error")]


def test_rows_that_lose_their_targets(prepared, monkeypatch):
    monkeypatch.setattr(encoding, "_merged", lambda turns: [(turns[0][0], [1, 1])])
    assert codes(prepared(ROWS)) == [("no-targets", "error")]


def test_long_rows_that_go_unnoticed(prepared, monkeypatch):
    assert codes(prepared(ROWS, max_length=9)) == [("answer-truncated", "error")]
    monkeypatch.setattr(encoding.Encoder, "_overlong", lambda *_: None)
    ready = prepared(ROWS, max_length=9)
    assert not ready.findings and codes(ready) == [("answer-truncated", "error")]


@pytest.mark.parametrize(
    ("row", "code", "severity"),
    [
        (ids(0, 0, 5, 2, prompt=2), "start-token-doubled", "error"),
        (ids(5, 9999, 2, prompt=2), "token-untrained", "error"),
        (ids(5, 6, 7, 2, 2, 2, 2, prompt=2), "loss-on-padding", "error"),
        (ids(2, 2, 2, 2, 5, 6, 2), "loss-on-padding", "error"),
        (ids(5, 6, 7, prompt=2), "stop-token-untrained", "warning"),
        ({"input_ids": [5, 6, 2], "labels": [-100, 6, -100]}, "stop-token-untrained", "warning"),
    ],
)
def test_a_faulty_row_is_found_in_any_block(row, code, severity, prepared, monkeypatch):
    monkeypatch.setattr(store, "BLOCK", 7)
    tokenizer = tiny.tokenizer()
    tokenizer.bos_token = "<|endoftext|>"
    sound = [ids(0, 10 + n, 6, 2, prompt=2) for n in range(8)]
    (finding,) = prove_data(prepared([*sound[:5], row, *sound[5:]], tokenizer))
    assert (finding.code, finding.severity) == (code, severity)
    assert finding.evidence == {"rows": 1, "first": ["the data row 6"]}


@pytest.mark.parametrize(("copies", "severity"), [(1, "note"), (100, "warning")])
def test_duplicates(copies, severity, prepared):
    ready = prepared(ROWS + ROWS[:1] * copies, eval="none")
    assert codes(ready) == [("duplicate-rows", severity)]
    assert describe(ready)["duplicates"] == copies


@pytest.mark.parametrize(("shared", "severity"), [(1, "warning"), (30, "error")])
def test_evaluation_rows_that_are_trained_on(shared, severity, prepared):
    ready = prepared(ROWS[:40], eval=ROWS[40 - shared :])
    assert codes(ready) == [("eval-overlaps-train", severity)]
    assert describe(ready)["eval_overlap"] == shared


def test_classes(prepared):
    labels = ["ham"] * 28 + ["spam", "Spam."]
    ready = prepared([{"text": str(n), "label": label} for n, label in enumerate(labels)])
    assert codes(ready) == [("labels-inconsistent", "warning"), ("classes-unbalanced", "warning")]
    assert describe(ready)["classes"] == {"ham": 28, "spam": 1, "Spam.": 1}


def test_the_figures_are_those_of_the_rows(prepared):
    rows = [ids(*range(10, 9 + n), 2, prompt=2) for n in (3, 4, 5, 50)]
    figures = json.loads(json.dumps(describe(prepared(rows, max_length=40))))
    histogram = figures.pop("length_histogram")
    assert figures == {
        "rows": 4,
        "eval_rows": 0,
        "sequences": 4,
        "tokens": 62,
        "targets": 54,
        "lengths": {"min": 3, "median": 5, "p95": 50, "max": 50},
        "overlong": 1,
        "duplicates": 0,
        "eval_overlap": 0,
        "empty_answers": 0,
    }
    assert sum(histogram["counts"]) == 4 and len(histogram["edges"]) == len(histogram["counts"]) + 1
