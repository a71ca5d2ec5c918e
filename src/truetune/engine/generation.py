"""Greedy answers: what every way of generating shares, and the way of stock transformers."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import DynamicCache, GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from truetune.data.rows import Row
from truetune.data.sharing import common_prefix


@dataclass(eq=False)
class Answer:
    """Is asked for with a prompt and a cap, and filled in as the model goes."""

    prompt: NDArray[np.int32]
    cap: int
    """The most tokens to generate, the stop token included."""
    enough: Callable[[list[int]], bool] | None = None
    """Hears the tokens so far, and may end the answer early."""
    tokens: list[int] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    """Of each token, given those before it."""
    stopped: bool = False
    """The last token is a stop token."""

    @property
    def said(self) -> list[int]:
        return self.tokens[:-1] if self.stopped else self.tokens

    @property
    def cut_off(self) -> bool:
        return not self.stopped and len(self.tokens) == self.cap

    def add(self, token: int, stops: Sequence[int]) -> bool:
        """Says whether the answer goes on."""
        self.tokens.append(token)
        self.stopped = token in stops
        ended = self.stopped or (self.enough is not None and self.enough(self.tokens))
        return not ended and len(self.tokens) < self.cap

    def follow(self, guesses: Sequence[int], true: list[int], stops: Sequence[int]) -> bool:
        """Takes the likeliest tokens along a true answer, and says whether that ended this one.

        They are the greedy answer's own up to and including the first that is not the true one.
        """
        for at, guess in enumerate(guesses):
            if not self.add(guess, stops):
                return True
            if true[at : at + 1] != [guess]:
                break
        self.tokens = []
        return False

    def as_row(self, targets: list[int]) -> Row:
        ids = np.concatenate([self.prompt, np.array(targets, np.int32)])
        return Row(ids, np.arange(len(ids)) >= len(self.prompt))


def extend(answers: Sequence[Answer], logits: Tensor, stops: Sequence[int]) -> list[bool]:
    """Adds each answer's likeliest token, and says which answers go on."""
    logits = logits.float()
    tokens = logits.argmax(-1)
    losses = logits.logsumexp(-1) - logits.gather(1, tokens[:, None])[:, 0]
    going = []
    for answer, token, loss in zip(answers, tokens.tolist(), losses.tolist(), strict=True):
        answer.losses.append(loss)
        going.append(answer.add(token, stops) and math.isfinite(loss))
    return going


def generate_padded(
    model: Any, answers: Sequence[Answer], stops: Sequence[int], **inputs: Any
) -> None:
    """By transformers' own `generate`, which knows every model's cache. Pads on the left."""
    width = max(len(answer.prompt) for answer in answers)
    ids, mask = np.zeros((2, len(answers), width), np.int64)
    for row, answer in enumerate(answers):
        ids[row] = np.pad(answer.prompt, (width - len(answer.prompt), 0), "edge")
        mask[row, width - len(answer.prompt) :] = 1
    going = np.ones(len(answers), bool)

    def record(_: Tensor, logits: Tensor) -> Tensor:
        rows = np.flatnonzero(going).tolist()
        if rows:  # on some devices, `generate` learns of the end a step late
            going[rows] = extend([answers[row] for row in rows], logits[rows], stops)
        return logits

    def done(*_: Any, **__: Any) -> Tensor:
        return torch.from_numpy(~going).to(model.device)

    # A checkpoint's own settings, such as a repetition penalty, would fill the gaps in ours.
    own = model.generation_config
    model.generation_config = GenerationConfig(max_new_tokens=max(a.cap for a in answers))
    try:
        model.generate(
            input_ids=torch.from_numpy(ids).to(model.device),
            attention_mask=torch.from_numpy(mask).to(model.device),
            logits_processor=LogitsProcessorList([record]),
            stopping_criteria=StoppingCriteriaList([done]),
            **inputs,
        )
    finally:
        model.generation_config = own


class Continuing:
    """Gives one answer at a time, and reads only what its last prompt and answer did not have."""

    def __init__(self) -> None:
        self._kept: tuple[NDArray[np.int32], Any] | None = None

    def __call__(self, model: Any, answers: Sequence[Answer], stops: Sequence[int]) -> None:
        (answer,) = answers
        # Given no config, a cache keeps what lies outside a window too, and so can be cut back.
        read, cache = self._kept or (answer.prompt[:0], DynamicCache())
        self._kept = None  # an interruption leaves the cache half written
        if stale := len(read) - common_prefix(read, answer.prompt[:-1]):
            cache.crop(-stale)
        renamed = "cache" in inspect.signature(model.forward).parameters  # by later transformers
        generate_padded(model, answers, stops, **{"cache" if renamed else "past_key_values": cache})
        self._kept = answer.as_row(answer.tokens).ids[: cache.get_seq_length()], cache
