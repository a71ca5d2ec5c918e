import math
import re
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st

from truetune import Finding, Run
from truetune.display import charts
from truetune.display.observers import watching
from truetune.display.report import write_report
from truetune.progress import Choice, Observer


class Page(HTMLParser):
    def __init__(self, run):
        super().__init__()
        self.tags, self.text = [], ""
        write_report(run)
        self.source = (run.folder / "report.html").read_text(encoding="utf-8")
        self.feed(self.source)

    def handle_starttag(self, tag, attrs):
        self.tags.append({"tag": tag, **dict(attrs)})

    def handle_data(self, data):
        self.text += data

    def values(self, attribute):
        return [tag[attribute] for tag in self.tags if attribute in tag]


def test_a_whole_run_is_on_one_self_contained_page(tmp_path, step):
    evidence = {"step": 2, "rows": list(range(100, 164))}
    run = Run(
        folder=tmp_path,
        metrics=[step(1), step(2, loss=9.0), step(3, grad_norm=math.inf, skipped=True), step(4)],
        eval_losses={0: 3.0, 4: 1.0},
        findings=[
            Finding(code="spike", severity="note", message="Up.", evidence=evidence, fix="Look.")
        ],
        choices=[Choice("batch_size", 16, "by size")],
        proofs=["fast and plain agree"],
        data={"length_histogram": {"edges": [0, 10, 20, 30], "counts": [5, 0, 1]}},
    )
    page = Page(run)
    assert page.values("aria-label") == [
        "Training loss",
        "Evaluation loss",
        "Gradient norm",
        "Learning rate",
        "Sequences by length",
    ]
    for words in (
        "none saved: the run did not finish",
        "3.0000 before training, 1.0000 after 4 steps",
        "skipped or not finite1 step: 3",
        "1. note[spike]: Up.",
        ", ".join(map(str, range(100, 164))),
        "batch-size16 (by size)",
        "fast and plain agree",
        "20 to 30: 1",
    ):
        assert words in page.text
    assert page.values("cx") == ["50.0%"] * 4  # the finding, on each curve
    assert [tag["x1"] for tag in page.tags if tag.get("class") == "flaw"] == ["75.0%"] * 2
    assert set(page.values("href")) == {"#" + name for name in page.values("id")}
    assert not re.search(r"<script|<link|src=|url\(|@import|https?:", page.source)


def test_a_run_stopped_before_step_one_has_its_finding_and_no_curve(tmp_path):
    finding = Finding(code="no-targets", severity="error", message="Nothing to learn.", fix="Add.")
    page = Page(Run(folder=tmp_path, findings=[finding]))
    assert "Failed: 1 error." in page.text
    assert page.values("aria-label") == []


def test_a_loss_that_was_never_finite_is_drawn_and_an_unmeasured_figure_is_not(tmp_path, step):
    metrics = [step(n, loss=math.nan, grad_norm=math.nan, lr=math.nan) for n in (1, 2)]
    page = Page(Run(folder=tmp_path, metrics=metrics))
    assert page.values("aria-label") == ["Training loss"]
    assert page.values("class").count("flaw") == 2


def test_users_text_stays_text(tmp_path, step):
    def page_with(words):
        (folder := tmp_path / words).mkdir()
        facts = {"step": 1, words: [words]}
        finding = Finding(code=words, severity="note", message=words, evidence=facts, fix=words)
        rest = {"choices": [Choice(words, words, words)], "data": {"classes": {words: 1}}}
        return Page(
            Run(folder=folder, metrics=[step(1)], findings=[finding], proofs=[words], **rest)
        )

    plain, odd = page_with("plain"), page_with('"><img>&amp;{{1}}\x1b\udcff')
    assert odd.tags == plain.tags
    assert odd.text == plain.text.replace("plain", r'"><img>&amp;{{1}}\x1b\udcff')


def test_a_long_run_makes_a_small_page(tmp_path, step):
    metrics = [step(n, loss=1 + n % 7, skipped=n % 2 == 0) for n in range(1, 100_001)]
    assert len(Page(Run(folder=tmp_path, metrics=metrics)).source) < 200_000


def test_thinning_keeps_a_spike_and_a_bad_step():
    losses = dict.fromkeys(range(1, 100_001), 1.0) | {25_000: 20.0, 75_000: math.nan}
    curve = charts.curve(losses, 100_000)
    [points] = curve.stretches
    peak = max(points, key=lambda point: point.high)
    assert len(points) == charts.MOST_POINTS
    assert (round(peak.x), peak.high) == (25, curve.y.at(20))
    assert curve.flaws == [75]


def test_a_line_breaks_where_the_value_is_not_finite():
    curve = charts.curve({1: 1.0, 2: math.inf, 3: 1.0, 4: 1.0}, 4)
    assert [[point.x for point in points] for points in curve.stretches] == [[25], [75, 100]]


@given(st.lists(st.floats(width=32), max_size=8), st.booleans())
def test_any_values_stay_inside_the_frame(values, log):
    curve = charts.curve(dict(enumerate(values, 1)), len(values), log=log)
    places = [place for axis in (curve.x, curve.y) for place, _ in axis.ticks()]
    places += [point.y for points in curve.stretches for point in points]
    assert len(curve.y.ticks()) >= 2
    assert all(0 <= place <= 100 for place in places)


@pytest.mark.parametrize(
    ("axis", "labels"),
    [
        (charts.Axis(0, 3, whole=True), ["0", "1", "2", "3"]),
        (charts.Axis(0, 12_000, whole=True), ["0", "5,000", "10,000"]),
        (charts.Axis(0, 2.1e-4), ["0", "5e-5", "1e-4", "1.5e-4", "2e-4"]),
        (charts.Axis(0.05, 200, log=True), ["0.1", "1", "10", "100"]),
    ],
)
def test_ticks_are_round(axis, labels):
    assert [label for _, label in axis.ticks()] == labels


def test_a_callers_observer_hears_all_and_finds_the_report_at_the_end(tmp_path, capsys):
    heard = []

    class Mine(Observer):
        def proved(self, claim):
            heard.append(claim)

        def ended(self, run):
            heard.append((run.folder / "report.html").exists())

    with watching(Mine()) as observer:
        observer.stage("Loading")
        observer.proved("it holds")
        observer.ended(Run(folder=tmp_path))
    assert heard == ["it holds", True]
    assert capsys.readouterr() == ("", "")
