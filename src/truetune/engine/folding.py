"""LoRA inside the base product, with projections that read the same input merged.

A group keeps one block, [[W, B], [A, 0]]. With u = x Aᵀ written into spare columns beside x,
[x, u] [W, B]ᵀ is the adapted output, and the backward pass is the mirror image. peft's modules
keep their weights: each base weight becomes a view of the block. Over a 4-bit base, a group keeps
only the block's border.
"""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from truetune.engine.overrides import Place, StandIn, place_of
from truetune.engine.packed import Packed, is_4bit
from truetune.engine.products import product

# Above this, the zeros between the members' B factors cost more than folding saves.
MAX_RANK = 128


@torch.library.custom_op("truetune::fill_spare_columns", mutates_args=["wide"])
def _fill_spare_columns(wide: Tensor, factor: Tensor) -> None:
    """An operator, so that the compiler leaves the product writing in place."""
    torch.mm(wide[:, : len(factor)], factor, out=wide[:, len(factor) :])


def _widened(parts: list[Tensor], factor: Tensor) -> Tensor:
    """[x, x @ factor], where x is `parts` side by side."""
    wide = torch.cat([*parts, parts[0].new_empty(len(parts[0]), factor.shape[1])], 1)
    _fill_spare_columns(wide, factor)
    return wide


def _spans(sizes: list[int]) -> Iterator[slice]:
    return (slice(*bounds) for bounds in pairwise(accumulate(sizes, initial=0)))


class _FoldedProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, kept: Tensor, packed: Packed | None, scaling: float, *factors: Tensor
    ) -> tuple[Tensor, ...]:
        """`factors` are each member's A and B. The block has their values already."""
        ctx.heights, ctx.ranks = [len(b) for b in factors[1::2]], [len(a) for a in factors[::2]]
        ctx.scaling, ctx.width, ctx.packed = scaling, factors[0].shape[1], packed
        height, block = sum(ctx.heights), kept if packed is None else packed.block(kept, x)
        wide = _widened([x], block[height:, : ctx.width].T)
        ctx.save_for_backward(wide, kept)
        y = product(wide, block[:height].T)
        return y.split(ctx.heights, 1) if len(ctx.heights) > 1 else (y,)

    @staticmethod
    def backward(ctx: Any, *dys: Tensor) -> tuple[Tensor | None, ...]:
        wide, kept = ctx.saved_tensors
        block = kept if ctx.packed is None else ctx.packed.block(kept, dys[0])
        height, width = sum(ctx.heights), ctx.width
        d_wide = _widened(list(dys), block[:height, width:])
        # A CPU's quick routines want the whole block.
        dx = product(d_wide, block)[:, :width] if block.is_cpu else d_wide @ block[:, :width]
        da = (d_wide[:, height:].T @ wide[:, :width]).float()
        db = d_wide[:, :height].T @ wide[:, width:]
        gradients = []
        rows = ranks = 0
        for member_height, rank in zip(ctx.heights, ctx.ranks, strict=True):
            own = db[rows : rows + member_height, ranks : ranks + rank]
            gradients += [da[ranks : ranks + rank], own.float() * ctx.scaling]
            rows, ranks = rows + member_height, ranks + rank
        return dx, None, None, None, *gradients


class _Group(nn.Module):
    def __init__(self, members: list[Any]) -> None:
        super().__init__()
        adapter = members[0].active_adapters[0]
        self.scaling = float(members[0].scaling[adapter])
        pairs = [(m.lora_A[adapter].weight, m.lora_B[adapter].weight) for m in members]
        self.factors = tuple(factor for pair in pairs for factor in pair)
        self.outputs: dict[int, Tensor] = {}
        heights, ranks = [len(b) for _, b in pairs], [len(a) for a, _ in pairs]
        height, width, bases = sum(heights), pairs[0][0].shape[1], [m.base_layer for m in members]
        like = bases[0].weight
        spare = sum(ranks) + -sum(ranks) % (16 if like.is_cpu else 64)  # keeps rows aligned
        self.packed = Packed.of(bases) if is_4bit(bases[0]) else None
        if self.packed:
            kept = like.data.new_zeros(spare, width + height + spare, dtype=bases[0].compute_dtype)
            a_side, b_side = kept[:, :width], kept[:, width:].T
        else:
            kept = like.new_zeros(height + spare, width + spare)
            a_side, b_side = kept[height:, :width], kept[:, width:]
            for member, rows in zip(members, _spans(heights), strict=True):
                view = kept[rows, :width].T if member.fan_in_fan_out else kept[rows, :width]
                member.base_layer.weight.data = view.copy_(member.base_layer.weight)
        self.block = nn.Parameter(kept, requires_grad=False)
        self.heights, self.a_side, self.bases = heights, a_side, tuple(bases)
        self.a_slots = [a_side[own] for own in _spans(ranks)]
        self.b_slots = [b_side[at] for at in zip(_spans(heights), _spans(ranks), strict=True)]

    @torch.no_grad()
    def refresh(self) -> None:
        for slot, a in zip(self.a_slots, self.factors[::2], strict=True):
            slot.copy_(a)
        for slot, b in zip(self.b_slots, self.factors[1::2], strict=True):
            torch.mul(b, self.scaling, out=slot)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        flat = x.flatten(0, -2).to(self.block.dtype)
        if self.packed is None and not torch.is_grad_enabled():
            return self._inferred(flat)
        outputs: tuple[Tensor, ...]
        outputs = _FoldedProduct.apply(flat, self.block, self.packed, self.scaling, *self.factors)
        return outputs

    def _inferred(self, x: Tensor) -> tuple[Tensor, ...]:
        """Without autograd's and the operator's overheads, which exceed one token's products."""
        wide = torch.cat([x, product(x, self.a_side.T)], 1)
        return product(wide, self.block[: sum(self.heights)].T).split_with_sizes(self.heights, 1)


class _Member(StandIn):
    """The group's first member to run computes for all."""

    def __init__(self, original: Any, group: _Group, index: int) -> None:
        super().__init__(original)
        self.group, self.index = group, index

    def forward(self, x: Tensor) -> Tensor:
        if self.index == 0:
            self.group.outputs.update(enumerate(self.group(x)))
        y = self.group.outputs.pop(self.index).unflatten(0, x.shape[:-1])
        bias = self.original.base_layer.bias
        return y if bias is None else y + bias.to(y.dtype)


def _foldable(module: Any) -> bool:
    whole = type(module) is lora.Linear and type(module.base_layer) in (nn.Linear, Conv1D)
    if not (whole or (isinstance(module, lora.LoraLayer) and is_4bit(module.base_layer))):
        return False
    adapter = module.active_adapters[0]
    return (
        isinstance(module.lora_dropout[adapter], nn.Identity)
        and adapter not in module.lora_variant
        and module.lora_B[adapter].bias is None
        and module.r[adapter] <= MAX_RANK
    )


class Folding:
    def __init__(self, model: nn.Module, groups: list[list[str]]) -> None:
        """`groups` are the survey's: each in the order in which the model calls its members."""
        self.stand_ins: dict[Place, nn.Module] = {}
        self._groups = []
        for group_names in groups:
            alike: dict[tuple[float, type], list[str]] = {}
            for name in group_names:
                module: Any = model.get_submodule(name)
                if _foldable(module):
                    kind = module.scaling[module.active_adapters[0]], type(module)
                    alike.setdefault(kind, []).append(name)
            for names in alike.values():
                members = [model.get_submodule(name) for name in names]
                self._groups.append(group := _Group(members))
                for index, (name, member) in enumerate(zip(names, members, strict=True)):
                    self.stand_ins[place_of(model, name)] = _Member(member, group, index)

    def refresh(self) -> None:
        """Copies the adapter's current values into the blocks."""
        for group in self._groups:
            group.refresh()

    def tensors(self) -> list[Tensor]:
        return [x for g in self._groups for x in (g.block, g.a_side, *g.a_slots, *g.b_slots)]

    def undo(self) -> None:
        """Gives each base weight memory of its own again, as saving it requires."""
        self.stand_ins = {}
        while self._groups:
            group = self._groups.pop()
            for base in () if group.packed else group.bases:
                base.weight.data = base.weight.data.clone(memory_format=torch.contiguous_format)
