"""AdamW in six bytes a weight: bf16, rounded stochastically, and bitsandbytes' 8-bit moments."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from truetune.engine.optimizer import BETAS, EPSILON, Optimizer
from truetune.engine.samples import fetched, sample, sample_stride

BLOCK = 256
"""Weights that share a scale in bitsandbytes' moments."""
PIECE = 2**24
"""Weights that are held in float32 at a time."""


def rounded_stochastically(values: Tensor) -> Tensor:
    """To bf16, up or down with chances that keep the mean. Plain rounding loses small updates."""
    noise = torch.randint(2**16, values.shape, dtype=torch.int32, device=values.device)
    return (
        noise.add_(values.view(torch.int32)).bitwise_and_(-(2**16)).view(torch.float32).bfloat16()
    )


class LeanOptimizer(Optimizer):
    spacing = torch.finfo(torch.bfloat16).eps

    def _allocate(self) -> dict[str, dict[str, Tensor]]:
        from bitsandbytes.functional import create_dynamic_map

        device = self.loss_scale.device
        self._codes = [create_dynamic_map(signed=signed).to(device) for signed in (True, False)]
        self._asked: dict[str, Tensor] = {}
        return {name: _moments(parameter) for name, parameter in self.parameters.items()}

    def _update(self, lr: float, divisor: Tensor, skipped: Tensor) -> None:
        from bitsandbytes.functional import optimizer_update_8bit_blockwise as update

        if skipped:  # the library's update cannot be called off on the device
            return
        for name, parameter in self.parameters.items():
            state = self._states[name]
            step, before = int(state["step"].add_(1)), sample(parameter).float().clone()
            assert parameter.grad is not None
            weights, gradients = parameter.data.view(-1), parameter.grad.view(-1)
            stride, asked = sample_stride(parameter), []
            for start in range(0, len(weights), PIECE):
                part, blocks = (
                    slice(start, start + PIECE),
                    slice(start // BLOCK, (start + PIECE) // BLOCK),
                )
                exact = weights[part].float()
                update(
                    "adam",
                    gradients[part].float() / divisor,
                    exact,
                    *(state["mean"][part], state["square"][part]),
                    *(*BETAS, 0.0, 0.0, EPSILON, step, lr, *self._codes),
                    *(state["mean_scale"][blocks], state["square_scale"][blocks]),
                    weight_decay=self._decay[name],
                )
                asked.append(exact[-start % stride :: stride].clone())
                # transformers keeps some weights in float32, such as a router's.
                is_exact = weights.dtype == exact.dtype
                weights[part] = exact if is_exact else rounded_stochastically(exact)
            self._asked[name] = torch.cat(asked) - before

    def asked(self, before: Mapping[str, np.ndarray], lr: float) -> dict[str, np.ndarray]:
        return fetched(self._asked)


def _moments(parameter: nn.Parameter) -> dict[str, Tensor]:
    count = parameter.numel()
    state = {"step": torch.empty(())}
    for moment in ("mean", "square"):
        state[moment] = parameter.new_empty(count, dtype=torch.uint8)
        state[f"{moment}_scale"] = parameter.new_empty(-(-count // BLOCK), dtype=torch.float32)
    return state
