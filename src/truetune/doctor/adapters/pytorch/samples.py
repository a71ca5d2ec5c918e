"""Samples of the weights and gradients through one update."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch.optim import SGD, Adam, AdamW, Optimizer

from truetune.doctor.adapters.pytorch.logits import pieces_of
from truetune.doctor.adapters.pytorch.shards import local
from truetune.doctor.adapters.pytorch.silence import why_silent
from truetune.doctor.evidence import Tensors

SIZE = 256
MAY_GO_UNUSED = ("pooler", "expert", "vision", "visual", "audio", "multi_modal")
"""Parts of a model that a batch of text need not reach."""
Samples = dict[str, np.ndarray]


def sample(tensors: Mapping[str, torch.Tensor | None]) -> Samples:
    """Evenly spread, and at the same places in tensors of one shape."""
    taken = {
        name: _spread(local(tensor).detach()).to(torch.float32, copy=True)
        for name, tensor in tensors.items()
        if tensor is not None
    }
    if not taken:
        return {}
    device = next(iter(taken.values())).device
    joined = torch.cat([each.to(device) for each in taken.values()]).cpu().numpy()
    ends = np.cumsum([len(each) for each in taken.values()])
    return dict(zip(taken, np.split(joined, ends[:-1]), strict=True))


def norm_of(weights: Iterable[torch.Tensor]) -> torch.Tensor:
    gradients = [_values(each.grad) for each in weights if each.grad is not None]
    return torch.nn.utils.get_total_norm(gradients)


class Update:
    """Made before a step's first backward pass, and told of each thing that follows."""

    def __init__(
        self, model: torch.nn.Module, named: Mapping[str, torch.Tensor], averaged_by_hand: bool
    ) -> None:
        self._model = model
        self._trained = {n: p for n, p in named.items() if p.requires_grad and local(p).numel()}
        self._frozen = {
            n: p for n, p in named.items() if not p.requires_grad and p.grad is not None
        }
        self._before, self._frozen_before = sample(self._trained), sample(self._frozen)
        self._carried = self._latest = self._gradients()
        self._computed = {name: np.zeros_like(each) for name, each in self._before.items()}
        self._averaged_by_hand = averaged_by_hand
        self._norms: dict[str, float] = {}
        self._applied: Samples = {}
        self._asked: Samples = {}
        self._after: Samples = {}
        self._norm, self._updates = 0.0, 0
        self._stepped: Counter[int] = Counter()
        self._silenced: dict[str, str] = {}

    def before_backward(self) -> bool:
        """Whether the gradients of earlier passes have been cleared."""
        earlier, self._latest = self._latest, self._gradients()
        return _any(earlier) and not _any(self._latest)

    def after_backward(self, scale: float) -> None:
        now = self._gradients()
        for name, gradient in now.items():
            self._computed[name] += (gradient - self._latest[name]) / scale
        self._latest = now
        norms = {n: 0.0 if p.grad is None else _norm(p.grad) for n, p in self._trained.items()}
        self._norms = {name: norm / scale for name, norm in norms.items()}
        self._norm = math.hypot(*self._norms.values())
        silent = {name: self._trained[name] for name, norm in norms.items() if not norm}
        self._silenced = why_silent(self._model, silent)

    def before_update(self, scale: float) -> None:
        """`scale` is what the optimiser itself will take out."""
        if not self._applied:
            self._applied = {n: g / scale for n, g in self._gradients().items()}
            self._before = sample(self._trained)  # a script may perturb or decay them by hand

    def after_update(self, optimizer: Optimizer) -> None:
        names = {id(weight): name for name, weight in self._trained.items()}
        for group in optimizer.param_groups:
            held = {names[id(p)]: p for p in group["params"] if id(p) in names}
            self._after |= sample(held)
            self._stepped.update(id(p) for p in group["params"] if id(p) in names)
            if type(optimizer) in (Adam, AdamW, SGD) and not group["maximize"]:
                for name, weight in held.items():
                    if weight.grad is not None:
                        state = optimizer.state.get(weight, {})
                        with np.errstate(all="ignore"):
                            self._asked[name] = self._ask(name, group, state)

    def tensors(self, grad_norm: float | None, held: set[int] | None, passes: int) -> Tensors:
        """A tensor that no optimiser holds is read last, since a master copy may be copied in."""
        late = sample({n: p for n, p in self._trained.items() if n not in self._after})
        frozen = sample(self._frozen)
        return Tensors(
            before=self._before,
            after=self._after | late,
            asked=self._asked,
            norms={
                name: norm
                for name, norm in self._norms.items()
                if norm or not self._may_go_unused(name)
            },
            computed={} if self._averaged_by_hand else self._computed,
            carried=self._carried if passes else {},  # or the script sets its gradients itself
            applied=self._applied,
            rescaled=grad_norm / self._norm if self._norm and grad_norm is not None else 1.0,
            unheld=[n for n, p in self._trained.items() if held is not None and id(p) not in held],
            updates=self._updates or None,
            repeats=max(self._stepped.values(), default=1),
            silenced=self._silenced,
            frozen_moved=[n for n, old in self._frozen_before.items() if (frozen[n] != old).any()],
        )

    def _may_go_unused(self, name: str) -> bool:
        """So may one process's rows of an embedding table."""
        if any(part in name for part in MAY_GO_UNUSED):
            return True
        weight = self._trained[name]
        if local(weight) is weight:
            return False
        return isinstance(self._model.get_submodule(name.rpartition(".")[0]), torch.nn.Embedding)

    def _gradients(self) -> Samples:
        found = sample({name: weight.grad for name, weight in self._trained.items()})
        return {n: found.get(n, np.zeros_like(like)) for n, like in self._before.items()}

    def _ask(self, name: str, group: Mapping, state: Mapping) -> np.ndarray:
        """The optimiser's published rule, applied to the state that it has just stored."""
        lr, decay = float(group["lr"]), group["weight_decay"] * self._before[name]
        kept = sample({key: value for key, value in state.items() if torch.is_tensor(value)})
        if "betas" not in group:
            slope = self._applied[name] + decay
            velocity = kept.get("momentum_buffer", slope)
            return -lr * (slope + group["momentum"] * velocity if group["nesterov"] else velocity)
        if not (step := float(state.get("step", 0))):
            return np.zeros_like(decay)
        self._updates = max(self._updates, int(step))
        first, second = (1 - float(beta) ** step for beta in group["betas"])
        spread = np.sqrt(kept.get("max_exp_avg_sq", kept["exp_avg_sq"]) / second) + group["eps"]
        return -lr * (kept["exp_avg"] / first / spread + decay * group["decoupled_weight_decay"])


def _any(samples: Samples) -> bool:
    return any(each.any() for each in samples.values())


def _norm(tensor: torch.Tensor) -> float:
    wide = torch.promote_types(tensor.dtype, torch.float32)
    (pieces,) = pieces_of(torch.atleast_1d(_values(local(tensor))))  # a CPU widens by copying
    norms = [torch.linalg.vector_norm(piece, dtype=wide) for piece in pieces]
    return math.hypot(*torch.stack(norms).tolist())


def _values(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.coalesce().values() if tensor.is_sparse else tensor.to_dense()


def _spread(tensor: torch.Tensor) -> torch.Tensor:
    """Flattening a sparse or a transposed tensor would copy all of it."""
    size = tensor.numel()
    gap = (size // SIZE) | 1
    if not tensor.is_sparse and (tensor := tensor.to_dense()).is_contiguous():
        return tensor.reshape(-1)[::gap][:SIZE]
    places = torch.arange(0, size, gap, device=tensor.device)[:SIZE]
    if not tensor.is_sparse:
        return tensor[torch.unravel_index(places, tensor.shape)]
    width = size // len(tensor)
    rows = tensor.index_select(0, places // width).to_dense().reshape(-1, width)
    return rows.gather(1, places[:, None] % width)[:, 0]
