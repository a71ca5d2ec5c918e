import shlex

import pytest

from truetune import Finding, Report, Run
from truetune.display import results
from truetune.display.screen import Screen
from truetune.progress import Choice


def test_the_result_of_training(tmp_path, capsys):
    run = Run(folder=tmp_path, eval_losses={0: 2.5, 40: 0.25})
    results.trained(Screen(), run)
    assert capsys.readouterr().out.splitlines() == [
        "Evaluation loss: 2.5000 before training, 0.2500 after 40 steps",
        f"Model: {tmp_path / 'model'}",
        f"Report: {tmp_path / 'report.html'}",
        "Try it:",
        "  " + results.command_to_try(run),
    ]


@pytest.mark.parametrize(
    ("severity", "expected"),
    [
        ("warning", "Ready to train: 1 proof passed, 1 warning.\n"),
        ("error", "Not ready to train: 1 proof passed, 1 error.\n"),
    ],
)
def test_the_result_of_a_check(capsys, severity, expected):
    finding = Finding(code="c", severity=severity, message="m", fix="f")
    results.checked(Screen(), Report(findings=[finding], proofs=["p"]))
    assert capsys.readouterr().out == expected


@pytest.mark.parametrize(
    ("task", "command", "rest"), [("chat", "chat", []), ("classify", "predict", ["DATA"])]
)
def test_the_command_to_try_suits_the_task_and_quotes_the_folder(tmp_path, task, command, rest):
    run = Run(folder=tmp_path / 'it\'s "a" $run `é`', choices=[Choice("task", task, "")])
    assert shlex.split(results.command_to_try(run)) == ["truetune", command, str(run.folder), *rest]
