import pytest

import tiny
from training_kit import train
from using_kit import PETS


@pytest.fixture(scope="session")
def pets(tmp_path_factory):
    """A full fine-tune that has learnt its rows, which share a system prompt."""
    folder = tmp_path_factory.mktemp("pets")
    base = tiny.save(folder / "base")
    return train(base, folder / "run", PETS, method="full", steps=60, batch_size=8, eval=0.2)
