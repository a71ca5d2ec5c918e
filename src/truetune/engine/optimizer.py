"""AdamW with clipping and loss scaling, which skips a bad step without waiting for the device."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from truetune.engine.samples import samples

BETAS, EPSILON = (0.9, 0.999), 1e-8
FIRST_LOSS_SCALE, STEPS_BEFORE_SCALE_GROWS = 4096.0, 200


class Optimizer(ABC):
    spacing = torch.finfo(torch.float32).eps
    """Between the values that a weight can take, relative to its size."""

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        *,
        weight_decay: float,
        max_grad_norm: float,
        scales_loss: bool,
    ) -> None:
        self.parameters, self.max_grad_norm, self.scales_loss = (
            parameters,
            max_grad_norm,
            scales_loss,
        )
        self._decay = {
            name: 0.0 if _is_norm_or_bias(name, p) else weight_decay
            for name, p in parameters.items()
        }
        device = next(iter(parameters.values())).device
        self.loss_scale = torch.ones((), device=device)
        self._good_steps = torch.zeros((), device=device)
        # Allocated now, so that the memory plan meets them and CUDA graphs can add into them.
        self._gradients = [torch.zeros_like(p) for p in parameters.values()]
        for parameter, gradient in zip(parameters.values(), self._gradients, strict=True):
            parameter.grad = gradient
        self._states = self._allocate()
        self.reset()

    @abstractmethod
    def _allocate(self) -> dict[str, dict[str, Tensor]]:
        """Each parameter's state, which `reset` fills with zeros."""

    @abstractmethod
    def _update(self, lr: float, divisor: Tensor, skipped: Tensor) -> None:
        """With the gradient divided by `divisor`, unless `skipped`."""

    @abstractmethod
    def asked(self, before: Mapping[str, np.ndarray], lr: float) -> dict[str, np.ndarray]:
        """The change to each of the `samples` that the last step should have made."""

    def reset(self) -> None:
        """Back to before the first step."""
        torch._foreach_zero_(list(self.state().values()))
        self.loss_scale.fill_(FIRST_LOSS_SCALE if self.scales_loss else 1)

    def state(self) -> dict[str, Tensor]:
        """The live tensors, not copies."""
        state = {"loss_scale": self.loss_scale, "good_steps": self._good_steps}
        for name, own in self._states.items():
            state |= {f"{name}.{key}": value for key, value in own.items()}
        return state

    def tensors(self) -> list[Tensor]:
        return [*self._gradients, *self.state().values()]

    def zero(self) -> None:
        torch._foreach_zero_(self._gradients)

    def step(self, lr: float, loss: Tensor) -> tuple[Tensor, Tensor]:
        """The gradient's norm before clipping, and 1 if the update was skipped."""
        norms = torch._foreach_norm(self._gradients, dtype=torch.float32)
        norm = self._overall(torch.stack(norms)) / self.loss_scale
        skipped = (~(norm + loss).isfinite()).float()
        excess = (norm + 1e-6) / self.max_grad_norm if self.max_grad_norm else torch.ones_like(norm)
        self._update(lr, self.loss_scale * excess.clamp(min=1), skipped)
        if self.scales_loss:
            self._good_steps.add_(1).mul_(1 - skipped)
            grows = (self._good_steps % STEPS_BEFORE_SCALE_GROWS == 0).float()
            self.loss_scale.mul_(torch.where(skipped > 0, 0.5, 1 + grows))
        return norm, skipped

    def _overall(self, norms: Tensor) -> Tensor:
        return norms.norm()

    def _samples(self, tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
        return samples(tensors)


class AdamW(Optimizer):
    def _allocate(self) -> dict[str, dict[str, Tensor]]:
        groups = [
            {
                "params": [p for n, p in self.parameters.items() if self._decay[n] == d],
                "weight_decay": d,
            }
            for d in sorted(set(self._decay.values()))
        ]
        self._adam = torch.optim.AdamW(groups, betas=BETAS, eps=EPSILON, fused=True)
        for parameter in self.parameters.values():
            moments = {key: torch.empty_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
            self._adam.state[parameter] = {"step": parameter.new_empty(()), **moments}
        return {name: self._adam.state[parameter] for name, parameter in self.parameters.items()}

    def _update(self, lr: float, divisor: Tensor, skipped: Tensor) -> None:
        vars(self._adam).update(grad_scale=divisor, found_inf=skipped)  # as torch's GradScaler does
        for group in self._adam.param_groups:
            group["lr"] = lr
        self._adam.step()

    def asked(self, before: Mapping[str, np.ndarray], lr: float) -> dict[str, np.ndarray]:
        steps = max(1.0, float(next(iter(self._states.values()))["step"]))
        means, squares = (
            self._samples({name: state[key] for name, state in self._states.items()})
            for key in ("exp_avg", "exp_avg_sq")
        )
        changes = {}
        for name in self._states.keys() & before.keys():
            spread = np.sqrt(squares[name] / (1 - BETAS[1] ** steps)) + EPSILON
            pull = means[name] / (1 - BETAS[0] ** steps) / spread
            changes[name] = -lr * (pull + self._decay[name] * before[name])
        return changes


def _is_norm_or_bias(name: str, parameter: nn.Parameter) -> bool:
    """Per-head norms and stacked experts' biases have two dimensions, so names count too."""
    return parameter.dim() < 2 or name.endswith("bias") or "norm" in "".join(name.split(".")[-2:])
