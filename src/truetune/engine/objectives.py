"""What a job asks a model to predict. An objective knows nothing of devices.

In every objective a row's targets are among its ids, each predicted from the ids before it. A
classifier's row is its text followed by the index of its label.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
)

from truetune.data.rows import Row


@dataclass(frozen=True)
class Batch:
    """Padded rows for the unmodified model."""

    inputs: dict[str, np.ndarray]
    where: tuple[np.ndarray, ...]
    """Each target's place in the logits. The first index is its row."""
    targets: np.ndarray


class Objective(ABC):
    description: str
    peft_task: str
    pools: bool
    """The model picks one position from its head's output, and the head is new."""

    @abstractmethod
    def auto_class(self, config: Any) -> Any: ...

    @abstractmethod
    def head(self, model: Any) -> nn.Module: ...

    @abstractmethod
    def batch(self, model: Any, rows: Sequence[Row]) -> Batch: ...

    def configure(self, config: Any) -> None:  # noqa: B027
        """Changes the base model's config before the model is built."""


class NextToken(Objective):
    description, peft_task, pools = "a causal language model", "CAUSAL_LM", False

    def auto_class(self, config: Any) -> Any:
        # The text model alone would have other tensor names than the checkpoint.
        wrapped = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and "text_config" in config
        return AutoModelForImageTextToText if wrapped else AutoModelForCausalLM

    def head(self, model: Any) -> nn.Module:
        head: nn.Module = model.get_output_embeddings()
        return head

    def batch(self, model: Any, rows: Sequence[Row]) -> Batch:
        inputs = _padded([row.ids for row in rows], filler=rows[0].ids[0])
        owners = np.concatenate([np.full(len(r.target_positions), i) for i, r in enumerate(rows)])
        at = np.concatenate([row.target_positions for row in rows])
        columns = at - 1
        if "logits_to_keep" in inspect.signature(model.forward).parameters:
            inputs["logits_to_keep"], columns = np.unique(columns, return_inverse=True)
        return Batch(inputs, (owners, columns), inputs["input_ids"][owners, at])


@dataclass(frozen=True)
class ClassLabel(Objective):
    labels: Sequence[str]
    pad_token_id: int
    """No text ends with it, so the stock model's pooling finds each row's true last token."""

    description, peft_task, pools = "a model that can classify text", "SEQ_CLS", True

    def auto_class(self, config: Any) -> Any:
        return AutoModelForSequenceClassification

    def head(self, model: Any) -> nn.Module:
        beside = (child for child in model.children() if child is not model.base_model)
        head: nn.Module = [child for child in beside if any(True for _ in child.parameters())][-1]
        return head

    def batch(self, model: Any, rows: Sequence[Row]) -> Batch:
        inputs = _padded([row.ids[:-1] for row in rows], filler=self.pad_token_id)
        return Batch(inputs, (np.arange(len(rows)),), np.array([r.ids[-1] for r in rows], np.int64))

    def configure(self, config: Any) -> None:
        if config.is_encoder_decoder:
            raise ValueError("it has both an encoder and a decoder. Take a model with one of them.")
        config.id2label = dict(enumerate(self.labels))
        config.label2id = {label: index for index, label in enumerate(self.labels)}
        config.problem_type = "single_label_classification"
        config.pad_token_id = config.get_text_config().pad_token_id = self.pad_token_id


def _padded(sequences: Sequence[np.ndarray], filler: int) -> dict[str, np.ndarray]:
    lengths = np.array([len(sequence) for sequence in sequences])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.full(mask.shape, filler, np.int64)
    ids[mask] = np.concatenate(sequences)
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64)}
