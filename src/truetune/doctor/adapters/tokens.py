"""What a tokenizer or a bare array of tokens gives away, where a model tells nothing."""

from typing import Any

import numpy as np

from truetune.doctor.evidence import IGNORED, Vocabulary

TURN_ENDS = ("<|eot_id|>", "<|im_end|>", "<end_of_turn>", "<|end|>")
"""Looked up in a keras-hub tokenizer, which has no chat template to learn them from."""


def vocabulary_of(tokenizer: Any) -> Vocabulary:
    """Of a keras-hub or a transformers tokenizer, or of None."""

    def ids(*roles: str) -> list[int]:
        given = (getattr(tokenizer, f"{role}_id", None) for role in roles)
        return [int(token) for token in given if token is not None]

    known = tokenizer.get_vocabulary() if hasattr(tokenizer, "get_vocabulary") else ()
    turn_ends = [int(tokenizer.token_to_id(token)) for token in TURN_ENDS if token in known]
    return Vocabulary(
        start=next(iter(ids("start_token", "bos_token")), None),
        stops=sorted({*ids("end_token", "end_token2", "eos_token"), *turn_ends}),
        pad=next(iter(ids("pad_token")), None),
    )


def filler_of(ids: np.ndarray) -> int | None:
    """The token that fills the end of rows, or their start, and stands within none."""
    for rows in (ids, ids[:, ::-1]):
        # Keras' text tools pad with 0, so that token needs less evidence.
        zeros = (rows[:, -2:] == 0).all(1).any()
        ends = rows[(rows[:, -3:] == rows[:, -1:]).all(1), -1]
        if zeros or (len(ends) > 1 and (ends == ends[0]).all()):
            filled = rows == (token := 0 if zeros else int(ends[0]))
            if not (filled[:, :-1] & ~filled[:, 1:]).any():
                return token
    return None


def is_copying(ids: np.ndarray, labels: np.ndarray) -> bool:
    """However few the targets are, no masked model is asked for the very tokens that it reads."""
    if labels.shape != ids.shape:
        return False
    telling = (labels != IGNORED) & (ids != np.roll(ids, 1, 1))  # unlike padding
    return bool(telling.any() and (labels == ids)[telling].mean() > 0.95)
