"""The embedding rows that an adapter trains too: which they are, and that peft may take them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from truetune.engine.survey import few_tokens
from truetune.findings import UsageError


def unlearned(model: Any, candidates: list[int]) -> list[int]:
    """Rows that pre-training never reached are near zero, or all but equal to each other."""
    padding = model.get_input_embeddings().padding_idx  # its row is meant to stay at zero
    candidates = [token for token in candidates if token != padding]
    flags = torch.zeros(len(candidates), dtype=torch.bool, device=model.device)
    for layer in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
        table = layer.weight.detach()
        rows = table[candidates].float()
        flags |= rows.norm(dim=1) < 0.01 * table.norm(dim=1).float().median()
        directions = F.normalize(rows).T
        twins = [
            (F.normalize(part.float()) @ directions > 0.999).sum(0) for part in table.split(8192)
        ]
        flags |= torch.stack(twins).sum(0) > 1  # each row is its own twin
    return [token for token, flag in zip(candidates, flags.tolist(), strict=True) if flag]


@contextmanager
def tables_unchanged(model: Any) -> Iterator[None]:
    """peft's trained rows replace these layers' own `forward`, with any norm or scale in it."""
    before = _outputs(model)
    yield
    for old, new in zip(before, _outputs(model), strict=True):
        if not (new - old).norm() <= 0.01 * old.norm():
            raise UsageError(
                "The data has tokens that this model never learnt, and peft cannot train their "
                "rows without changing what its embeddings compute. Pass --method full."
            )


@torch.no_grad()
def _outputs(model: Any) -> list[Tensor]:
    outputs = [model.get_input_embeddings()(few_tokens(model))]
    if head := model.get_output_embeddings():
        outputs.append(head(head.weight[:1]))
    return [output.float() for output in outputs]
