"""Small jobs, for tests that go through the public interface."""

import pytest

import truetune
from truetune.progress import Observer

SUMS = [
    {"prompt": f"What is {a} plus {b}?", "answer": f"It is {a + b}." + " Yes." * (a % 3)}
    for a in range(8)
    for b in range(8)
]


def train(model, out, data=SUMS, **options):
    options = {"steps": 6, "lr": 1e-2, "eval": "none"} | options
    return truetune.train(model, data, out=out, observer=Observer(), **options)


def check(model, data=SUMS, **options):
    return truetune.check(model, data, observer=Observer(), **options)


def stopping_finding(model, out, data=SUMS, **options):
    """The one error that ends the run."""
    with pytest.raises(truetune.Stopped) as raised:
        train(model, out, data, **options)
    (error,) = [finding for finding in raised.value.findings if finding.severity == "error"]
    return error


def chosen(report, name):
    return {choice.name: choice.value for choice in report.choices}[name]


def codes(report):
    return [(finding.code, finding.severity) for finding in report.findings]
