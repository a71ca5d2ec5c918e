import json

import pytest

import tiny
from truetune.data.prepare import prepare
from truetune.data.reading import Reader
from truetune.data.sources import open_source
from truetune.data.vocabulary import Vocabulary
from truetune.options import Options


@pytest.fixture
def write(tmp_path):
    """Saves text, bytes or rows (as JSONL), and gives the path."""

    def write(name, content):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return write


@pytest.fixture
def read():
    """Each example or `BadRow` of the data."""

    def read(data, **options):
        return [each for _, each in Reader(Options(**options)).examples(open_source(data))]

    return read


@pytest.fixture
def prepared(monkeypatch):
    """`prepare` for a tokenizer that is in memory, which saves writing a model folder."""

    def prepared(data, tokenizer=None, **options):
        tokenizer = tokenizer or tiny.tokenizer()
        with monkeypatch.context() as patch:
            vocabulary = Vocabulary(tokenizer, len(tokenizer), 8192)
            patch.setattr(Vocabulary, "of", lambda *_, **__: vocabulary)
            return prepare("tiny", data, Options(**options))

    return prepared


@pytest.fixture
def trained():
    """The trained runs of text, over all sequences."""
    return lambda ready: [text for row in ready.shown() for text, on in row.pieces if on]
