"""Which of a model's own weights can learn from text, and which never have."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn


def trained(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def freeze_unreached(model: Any) -> list[str]:
    """Weights that text never passes through, such as a vision tower's, are left as they are."""
    ids = torch.arange(3, 9, device=model.device)[None]
    model(input_ids=ids, use_cache=False).logits.sum().backward()
    unreached = [name for name, parameter in trained(model).items() if parameter.grad is None]
    for name in unreached:
        model.get_parameter(name).requires_grad_(False)
    model.zero_grad()
    return unreached


def unlearned_tokens(model: Any, candidates: list[int]) -> list[int]:
    """Rows that pre-training never reached are near zero, or all but equal to each other."""
    padding = model.get_input_embeddings().padding_idx  # its row is meant to stay at zero
    candidates = [token for token in candidates if token != padding]
    unlearned = torch.zeros(len(candidates), dtype=torch.bool, device=model.device)
    for layer in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
        table = layer.weight.detach()
        rows = table[candidates].float()
        unlearned |= rows.norm(dim=1) < 0.01 * table.norm(dim=1).float().median()
        directions = F.normalize(rows).T
        twins = [
            (F.normalize(part.float()) @ directions > 0.999).sum(0) for part in table.split(8192)
        ]
        unlearned |= torch.stack(twins).sum(0) > 1  # each row is its own twin
    return [token for token, flag in zip(candidates, unlearned.tolist(), strict=True) if flag]
