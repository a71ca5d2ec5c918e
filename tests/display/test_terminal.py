import io
import logging
import os
import sys
from pathlib import Path

import pytest
from rich.text import Text

from truetune import Finding, Run, Stopped
from truetune.display import gauges
from truetune.display.rows import highlighted
from truetune.display.screen import Screen
from truetune.display.terminal import Terminal
from truetune.progress import Choice, ShownRow

TRUNCATED = Finding(
    code="answer-truncated",
    severity="error",
    message="214 of 1,000 rows lose their answer.",
    evidence={"file": "train.jsonl", "row": 17, "prompt_tokens": 2310},
    fix="Raise --max-length to 4096.",
)
SPIKE = Finding(code="spike", severity="warning", message="Up.", fix="A.\nB.", confirmed=True)
ODD = "[bold]:smile:[/x]\x1b]0;title\x07\r"
ODD_AS_TEXT = r"[bold]:smile:[/x]\x1b]0;title\x07\r"


def row(*pieces):
    return ShownRow(7, [5, 6, 7], [-100, 6, 7], list(pieces))


@pytest.mark.parametrize(
    ("event", "given", "expected"),
    [
        (
            "found",
            [TRUNCATED],
            [
                "error[answer-truncated]: 214 of 1,000 rows lose their answer.",
                "  evidence: file: train.jsonl; row: 17; prompt tokens: 2,310",
                "  help: Raise --max-length to 4096.",
            ],
        ),
        (
            "found",
            [SPIKE],
            ["warning[spike]: Up.", "  confirmed: by an experiment", "  help: A.", "        B."],
        ),
        (
            "chose",
            [[Choice("batch_size", 16, "by the data's size"), Choice("seed", 0, "")]],
            ["Choices", "  batch-size      16  (by the data's size)", "  seed            0"],
        ),
        ("chose", [[]], []),
        (
            "described",
            [{"shared_share": 0.5}],
            ["Data", "  sharing         saves 50.0% of the tokens"],
        ),
        (
            "sampled",
            [row(("Q:\n", False), ("A<end>", True))],
            ["Row 7: 3 tokens, 2 of them ⟦trained⟧", "  Q:", "  ⟦A<end>⟧"],
        ),
        ("proved", ["it holds " * 20 + "well"], ["proved: " + "it holds " * 20 + "well"]),
        ("evaluated", [0, 2.5], ["evaluation loss 2.5000 before training"]),
        ("ended", [Run(folder=Path("a"))], []),
        (
            "ended",
            [Run(folder=Path("a"), findings=[TRUNCATED])],
            ["The run stopped. Its report is a/report.html"],
        ),
        ("failed", ["No such file."], ["error: No such file."]),
    ],
)
def test_what_an_event_prints(capsys, event, given, expected):
    getattr(Terminal(), event)(*given)
    out, err = capsys.readouterr()
    assert (out, err.splitlines()) == ("", expected)


@pytest.mark.parametrize(
    ("event", "given", "times"),
    [
        ("stage", ODD, 1),
        ("proved", ODD, 1),
        ("failed", ODD, 1),
        ("described", {"classes": {ODD: 1}}, 1),
        ("chose", [Choice(ODD, ODD, ODD)], 3),
        ("sampled", row((ODD, False), (ODD, True)), 2),
        ("found", Finding(code=ODD, severity="note", message=ODD, evidence={ODD: ODD}, fix=ODD), 5),
    ],
)
def test_users_text_stays_text(capsys, event, given, times):
    getattr(Terminal(), event)(given)
    assert capsys.readouterr().err.count(ODD_AS_TEXT) == times


def test_choices_told_one_after_another_share_a_heading(capsys):
    terminal, choices = Terminal(), [Choice("seed", 0, "")]
    terminal.chose(choices)
    terminal.chose(choices)
    terminal.stage("Loading")
    terminal.chose(choices)
    words = [line.split()[0] for line in capsys.readouterr().err.splitlines()]
    assert words == ["Choices", "seed", "seed", "Loading", "Choices", "seed"]


def test_each_finding_of_a_stopped_job_is_shown_once(capsys):
    with pytest.raises(Stopped), Terminal() as terminal:
        terminal.found(SPIKE)
        raise Stopped(SPIKE, TRUNCATED)
    err = capsys.readouterr().err
    assert (err.count("[spike]"), err.count("[answer-truncated]")) == (1, 1)


def test_targets_are_coloured_and_lines_fit_a_terminal(capsys, as_terminal):
    Terminal().sampled(row(("word " * 30, False), ("yes", True)))
    err = capsys.readouterr().err
    assert "\x1b[1;32m⟦yes⟧\x1b[0m" in err
    assert max(map(len, Text.from_ansi(err).plain.splitlines())) <= 60


def test_targets_are_marked_where_only_ascii_shows(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert highlighted(Screen(), row(("Q", False), ("A", True)))[1].plain == "  Q[[A]]"


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        ([("x" * 399, True)], f"⟦{'x' * 399}⟧"),
        (
            [("<" + "x" * 998 + ">", False), ("yes", True)],
            f"<{'x' * 159} ...680 more characters... {'x' * 159}>⟦yes⟧",
        ),
        ([("x\n" * 100 + "x", False)], "x\n  " * 4 + "x ...183 more characters... x" + "\n  x" * 4),
        (
            [(str(turn), turn % 2 == 1) for turn in range(10)],
            "0⟦1⟧2 ...4 more characters... ⟦7⟧8⟦9⟧",
        ),
    ],
)
def test_a_brief_row_keeps_its_edges(pieces, expected):
    assert highlighted(Screen(), row(*pieces), brief=True)[1].plain == "  " + expected
    assert "more characters" not in highlighted(Screen(), row(*pieces))[1].plain


@pytest.mark.parametrize(("taken", "drawn"), [(30, [1, 11, 21, 30]), (21, [1, 11, 21]), (0, [])])
def test_a_log_gets_a_line_now_and_then_and_the_last(capsys, monkeypatch, step, taken, drawn):
    with Terminal() as terminal:
        terminal.started(30, 0)
        for number in range(1, taken + 1):
            monkeypatch.setattr(gauges.time, "monotonic", lambda second=number: second)
            terminal.stepped(step(number))
    lines = capsys.readouterr().err.splitlines()
    assert [line.split("  ")[0] for line in lines] == [f"step {number}/30" for number in drawn]


def test_an_error_comes_after_the_last_progress_line(capsys, step):
    with Terminal() as terminal:
        terminal.started(10, 0)
        terminal.stepped(step(1))
        terminal.stepped(step(2))
        terminal.found(TRUNCATED)
    err = capsys.readouterr().err
    assert err.index("step 2/10") < err.index("error[")


def test_a_librarys_log_goes_above_the_bar_and_ctrl_c_tidies_up(capsys, as_terminal, step):
    stderr, handler = sys.stderr, logging.StreamHandler()
    logger = logging.getLogger("some_library")
    logger.addHandler(handler)
    with pytest.raises(KeyboardInterrupt), Terminal() as terminal:
        terminal.started(10, 0)
        terminal.stepped(step(1))
        logger.warning("chatter")
        raise KeyboardInterrupt
    logger.removeHandler(handler)
    err = capsys.readouterr().err
    assert "\r\x1b[2Kchatter\n" in err
    assert "step 1/10  loss 2.0000  200 tokens/s  5s left" in err
    assert err.rindex("\x1b[?25h") > err.rindex("\x1b[?25l")  # the cursor shows
    assert sys.stderr is handler.stream is stderr


def test_a_closed_pipe_silences_the_output_and_nothing_else(monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe:  # closing it would raise if the lines were still owed
        monkeypatch.setattr(sys, "stderr", pipe)
        screen = Screen(stderr=True)
        screen.say(Text("unheard"))
        assert screen.quiet


def test_a_notebook_gets_one_output_with_the_progress_and_the_loss(monkeypatch, step):
    ipython = pytest.importorskip("IPython.core.interactiveshell")
    shell, published = ipython.InteractiveShell.instance(), []
    monkeypatch.setattr(shell.display_pub, "publish", lambda **output: published.append(output))
    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    with Terminal() as terminal:
        terminal.started(3, 0)
        for number in (1, 2, 3):
            terminal.stepped(step(number, skipped=number == 2))
    ipython.InteractiveShell.clear_instance()
    assert len({output["transient"]["display_id"] for output in published}) == 1
    page = published[-1]["data"]["text/html"]
    assert "step 3/3  loss 2.0000  1 skipped" in page
    assert (page.count("<polyline"), page.count('class="flaw"')) == (1, 1)
