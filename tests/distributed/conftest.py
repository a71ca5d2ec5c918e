import pytest

import mesh_kit
from truetune.training.launcher import crew


@pytest.fixture(autouse=True)
def forked_ranks(monkeypatch):
    """No test may leave a process behind."""
    before = mesh_kit.children()
    monkeypatch.setattr(crew, "spawn", mesh_kit.Forked)
    yield
    assert mesh_kit.children() <= before
