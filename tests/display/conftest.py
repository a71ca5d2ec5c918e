import pytest

from truetune.progress import StepMetrics


@pytest.fixture
def step():
    def metrics(number, **changes):
        usual = {"loss": 2.0, "grad_norm": 1.0, "lr": 1e-3, "tokens": 100, "targets": 10}
        return StepMetrics(step=number, **{**usual, "seconds": 0.5, **changes})

    return metrics


@pytest.fixture(autouse=True)
def plain_output(monkeypatch):
    for name in ("FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def as_terminal(monkeypatch, plain_output):
    """Has rich treat the captured streams as a terminal, 60 columns wide."""
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "60"}.items():
        monkeypatch.setenv(name, value)
