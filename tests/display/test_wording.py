import math
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from truetune import Finding
from truetune.display import wording
from truetune.display.meter import Meter


@pytest.mark.parametrize(
    ("words", "given", "expected"),
    [
        (wording.printable, "a\x1b[2Jb\r\x9b\x07", r"a\x1b[2Jb\r\x9b\x07"),
        (wording.printable, "\u202eexe.txt \udcff", r"\u202eexe.txt \udcff"),
        (wording.printable, "é\t日本\n👩\u200d💻 \\", "é\t日本\n👩\u200d💻 \\"),
        (wording.duration, 0.2, "1s"),
        (wording.duration, 59.6, "1m 00s"),
        (wording.duration, 3725, "1h 02m"),
        (wording.loss, 2.5, "2.5000"),
        (wording.loss, 0, "0.0000"),
        (wording.loss, 2e-6, "2.00e-06"),
        (wording.loss, 3e30, "3.00e+30"),
        (wording.loss, math.nan, "nan"),
        (wording.value, None, "none"),
        (wording.value, False, "no"),
        (wording.value, 2048, "2,048"),
        (wording.value, 12345.6, "12,346"),
        (wording.value, 0.00020000001, "0.0002"),
        (wording.value, math.inf, "inf"),
        (wording.value, {"prompt": "q", "answer": "a"}, "prompt=q, answer=a"),
        (wording.value, [1000, 2000], "1000, 2000"),
        (wording.value, [], "none"),
        (wording.value, [0] * 15, "0, " * 11 + "0 and 3 more"),
        (wording.evaluation, {}, "not measured"),
        (wording.evaluation, {0: 2.0}, "2.0000 before training"),
        (wording.evaluation, {1: 1.5, 0: 2.0}, "2.0000 before training, 1.5000 after 1 step"),
        (wording.evaluation, {0: 2, 5: 0.1, 9: 3}, "2.0000 before training, 3.0000 after 9 steps"),
    ],
)
def test_words_for_a_value(words, given, expected):
    assert words(given) == expected


@given(st.text(st.characters(categories=["Cc", "Cs", "Zl", "Zp", "L"])))
def test_printable_text_holds_no_control_code(text):
    left = set(wording.printable(text)) - {"\n", "\t"}
    assert all(unicodedata.category(each) not in ("Cc", "Cs", "Zl", "Zp") for each in left)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ({}, {}),
        ({"rows": 1045, "eval_rows": 55}, {"rows": "1,045 to train on, 55 to evaluate on"}),
        ({"tokens": 0, "targets": 0, "sequences": 0, "duplicates": 0}, {}),
        (
            {"tokens": 2000, "targets": 500, "sequences": 1},
            {"tokens": "2,000 in 1 sequence", "targets": "500 (25.0% of the tokens)"},
        ),
        (
            {"lengths": {"min": 4, "median": 70.0, "p95": 1200.2, "max": 4000}},
            {"lengths": "min 4, median 70, p95 1,200, max 4,000"},
        ),
        ({"classes": {"bad": 2, "good": 1500}}, {"classes": "good (1,500), bad (2)"}),
        (
            {"overlong": 1, "duplicates": 0, "empty_answers": 2, "eval_overlap": 3},
            {"of note": "1 overlong row, 2 empty answers, 3 rows also in evaluation"},
        ),
        ({"shared_share": 0.925}, {"sharing": "saves 92.5% of the tokens"}),
    ],
)
def test_figures_on_the_data(data, expected):
    assert wording.figures(data) == expected


@pytest.mark.parametrize(
    ("severities", "expected"),
    [([], "no findings"), (["note", "error", "note"], "1 error, 2 notes")],
)
def test_a_tally_of_findings(severities, expected):
    findings = [Finding(code="c", severity=each, message="m", fix="f") for each in severities]
    assert wording.tally(findings) == expected


@pytest.mark.parametrize(
    ("done", "taken", "expected"),
    [
        (0, [], "step 0/10"),
        (0, [{}], "step 1/10  loss 2.0000  200 tokens/s  5s left"),
        (0, [{"seconds": 60}, {"loss": 1}], "step 2/10  loss 1.0000  200 tokens/s  4s left"),
        (6, [{"seconds": 60}, {}], "step 8/10  loss 2.0000  200 tokens/s  1s left"),
        (9, [{}], "step 10/10  loss 2.0000  200 tokens/s"),
        (0, [{"seconds": 0}], "step 1/10  loss 2.0000"),
        (9, [{"loss": math.nan, "skipped": True}], "step 10/10  loss nan  1 skipped  200 tokens/s"),
    ],
)
def test_the_progress_line(step, done, taken, expected):
    meter = Meter(10, done)
    for number, changes in enumerate(taken, done + 1):
        meter.record(step(number, **changes))
    assert str(meter) == expected
