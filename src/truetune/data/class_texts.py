"""The tokens that a classifier reads: those of the stock `tokenizer(text)`, cut to fit."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from truetune.data.examples import Labelled
from truetune.data.sharing import common_prefix
from truetune.data.vocabulary import Vocabulary
from truetune.findings import UsageError
from truetune.options import Keep

GAP = "\n\n"
"""Between a system prompt and the text."""


class ClassTexts:
    """Sets the tokenizer up so that, once saved, it pads and truncates as training did."""

    def __init__(self, vocabulary: Vocabulary, max_length: int, keep: Keep) -> None:
        self._tokenizer = tokenizer = vocabulary.tokenizer
        self._max_length, self._keep = max_length, keep
        tokenizer.pad_token = _pad_token(vocabulary)
        tokenizer.padding_side = "right"  # or a text's positions would depend on its batch
        tokenizer.truncation_side = "left" if keep == "end" else "right"
        tokenizer.model_max_length = max_length
        added = tokenizer("a", return_special_tokens_mask=True)["special_tokens_mask"]
        self._before, self._after = added.index(0), added[::-1].index(0)

    def whole(self, texts: Sequence[Labelled]) -> list[list[int]]:
        return self._stock([GAP.join(filter(None, (each.system, each.text))) for each in texts])

    def fitted(self, ids: list[int], system: str = "") -> list[int]:
        """What the model reads of a text's `whole` ids. It may be nothing."""
        if len(ids) > self._max_length:
            ids = self._cut(ids, system)
        # The stock model reads a row at its last token that is not padding.
        end = len(ids)
        while end and ids[end - 1] == self._tokenizer.pad_token_id:
            end -= 1
        return ids[:end]

    def _cut(self, ids: list[int], system: str) -> list[int]:
        """Special tokens at either end, and the system prompt, stay."""
        before = self._before
        if system:
            before = common_prefix(np.array(self._stock([system + GAP])[0]), np.array(ids))
        room = self._max_length - before - self._after
        if room < 1:
            what = "system prompt" if system else "tokenizer's special tokens"
            raise UsageError(
                f"--max-length {self._max_length} leaves no room for a text beside the {what}. "
                "Raise it."
            )
        first = {"start": room, "end": 0, "both": room // 2}[self._keep]
        return ids[: before + first] + ids[len(ids) - self._after - (room - first) :]

    def _stock(self, texts: list[str]) -> list[list[int]]:
        if not texts:
            return []
        only_ids = {"return_attention_mask": False, "return_token_type_ids": False}
        ids: list[list[int]] = self._tokenizer(texts, verbose=False, **only_ids)["input_ids"]
        return ids


def _pad_token(vocabulary: Vocabulary) -> Any:
    """One that the model already has an embedding for."""
    tokenizer = vocabulary.tokenizer
    for token in (tokenizer.pad_token, tokenizer.eos_token, *tokenizer.all_special_tokens):
        if token is not None and vocabulary.id(token) < vocabulary.rows:
            return token
    raise UsageError(
        "A classifier needs a token to pad with, and this tokenizer has no special token. Name "
        "one as pad_token in its tokenizer_config.json."
    )
