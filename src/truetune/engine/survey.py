"""What a model does, learnt by running it on a few tokens rather than from its name."""

import re
from collections import Counter, defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from truetune.engine import randomness
from truetune.engine.head import LogitTransform
from truetune.engine.objectives import NextToken, Objective
from truetune.engine.overrides import attention_named

DELTA_RULE_CHUNK = 64


@dataclass
class Survey:
    objective: Objective
    layers: list[str] = field(default_factory=list)
    linears: list[str] = field(default_factory=list)
    """Those that text passes through, less the output head."""
    groups: list[list[str]] = field(default_factory=list)
    """Linear layers that run once, grouped where siblings read the same input."""
    head: str = ""
    outputs: int = 0
    """The head's width: the vocabulary, or the classes."""
    logits: LogitTransform = field(default_factory=LogitTransform)
    head_dims: set[int] = field(default_factory=set)
    cached: int = 0
    """The numbers in a token's keys and values, over all layers."""
    attention_capped: bool = False
    attention_sinks: bool = False
    attention_dropout: bool = False
    narrowest_window: float = float("inf")
    chunk: int = 1
    """Recurrent layers pad each row to a multiple of this."""
    random: bool = False
    """Training mode draws random numbers."""
    sees_ahead: bool = False
    """A token's output depends on later tokens, though the job is to predict them."""
    balances_router: bool = False
    row_by_row: bool = False
    """A row's loss would depend on the rows batched with it."""
    reads_padding: bool = False
    """A classifier's output would depend on what is behind the mask."""
    obstacle: str = ""
    """Why the fast path cannot be exact, where short proof rows might not show it."""

    @property
    def attention_is_plain(self) -> bool:
        return not (self.attention_dropout or self.attention_capped or self.attention_sinks)


def survey(model: Any, longest: int, objective: Objective | None = None) -> Survey:
    """`longest` is the most tokens in a row of the job."""
    found = Survey(objective or NextToken())
    ids = few_tokens(model)
    model.train()
    with torch.no_grad():
        _trace_modules(model, ids, found)
        _trace_attention(model, ids, longest, found)
    config = model.config.get_text_config()
    if found.objective.pools and found.obstacle:
        found.reads_padding = _reads_padding(model, ids, config.pad_token_id)
    found.chunk = _chunk(model, found.layers, config)
    if getattr(config, "output_router_logits", False) and not found.objective.pools:
        found.balances_router = found.row_by_row = True
        found.obstacle = "its config turns on a router's balancing loss, which counts every token"
    if longest > _rotary_limit(config):
        found.row_by_row = True
        found.obstacle = "its rotary frequencies change with the length of rows this long"
    return found


def is_routed(name: str) -> bool:
    """Of an expert that is a module of its own, which a few rows may never be sent to."""
    return bool(re.search(r"experts\.(expert_)?\d+\.", name))


def few_tokens(model: Any) -> Tensor:
    return torch.arange(3, 9, device=model.device)[None]


def _trace_modules(model: Any, ids: Tensor, found: Survey) -> None:
    head = found.objective.head(model)
    calls: list[tuple[str, Any]] = []
    watched: list[str] = []
    ramp = torch.tensor([1e-3, 1e30, -9.0, -1.0, 0.5, 3.0, 20.0], device=ids.device)

    def put_ramp(_: nn.Module, args: Any, output: Tensor) -> Tensor | None:
        found.outputs = output.shape[-1]
        return None if found.objective.pools else ramp.clone()[None, None]

    def watch(name: str, module: nn.Module) -> Any:
        def note(_: nn.Module, args: Any, output: Any) -> None:
            if isinstance(module, GradientCheckpointingLayer) or _is_product(module, output):
                calls.append((name, args[:1]))

        return module.register_forward_hook(note)

    # An adapted layer counts as one.
    parts = {
        part for m in model.modules() if isinstance(m, LoraLayer) for part in [*m.modules()][1:]
    }
    kinds = nn.Linear | Conv1D | LoraLayer | GradientCheckpointingLayer
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if module is head:
                found.head = name
                hooks.enter_context(head.register_forward_hook(put_ramp))
            elif isinstance(module, kinds) and module not in parts:
                hooks.enter_context(watch(name, module))
                watched.append(name)
        before = randomness.state_of(ids.device)
        logits = model(input_ids=ids, use_cache=False).logits.flatten()
        found.random = not torch.equal(before, randomness.state_of(ids.device))

    if transform := LogitTransform() if found.objective.pools else LogitTransform.fit(ramp, logits):
        found.logits = transform
    else:
        found.obstacle = "it changes its logits after the output layer in an unknown way"
    counts = Counter(name for name, _ in calls)
    for name in counts:
        is_layer = isinstance(model.get_submodule(name), GradientCheckpointingLayer)
        (found.layers if is_layer else found.linears).append(name)
    found.linears += [name for name in watched if is_routed(name) and name not in counts]
    readers = defaultdict(list)
    for name, args in calls:
        if name in found.linears and counts[name] == 1 and args and not is_routed(name):
            readers[name.rpartition(".")[0], id(args[0])].append(name)
    found.groups = list(readers.values())


def _is_product(linear: Any, output: Any) -> bool:
    """Some routers return more than their product, and a grouped layer only blocks of it."""
    if not isinstance(output, Tensor):
        return False
    return bool(output.shape[-1] == getattr(linear, "out_features", output.shape[-1]))


@dataclass(frozen=True)
class _Mask:
    """Stands in for a mask, to show which window each layer's would have had."""

    window: int

    def __getitem__(self, _: Any) -> "_Mask":
        return self


def _note_attention(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: _Mask,
    *,
    noted: list[Any],
    **kwargs: Any,
) -> tuple[Tensor, None]:
    kwargs.setdefault("is_causal", getattr(module, "is_causal", True))
    noted.append((attention_mask.window, k.shape[1], (q.shape[-1], v.shape[-1]), kwargs))
    return q.new_zeros(len(q), q.shape[2], q.shape[1], v.shape[-1]), None


AttentionInterface.register("truetune_survey", _note_attention)
AttentionMaskInterface.register("truetune_survey", lambda local_size=0, **_: _Mask(local_size or 0))


def _trace_attention(model: Any, ids: Tensor, longest: int, found: Survey) -> None:
    noted: list[Any] = []

    def spoil(_: nn.Module, args: Any, embeddings: Tensor) -> Tensor:
        return embeddings.index_fill(1, ids.new_tensor([ids.shape[1] - 2]), torch.nan)

    def ends_in_nan(noted: list[Any]) -> bool:
        with attention_named(model, "truetune_survey"):
            logits = model(input_ids=ids, use_cache=False, noted=noted).logits
        return bool(logits.flatten()[-1].isnan())

    # With attention giving zeros, only another kind of layer can carry the NaN to the next token.
    try:
        with model.get_input_embeddings().register_forward_hook(spoil):
            carried = ends_in_nan(noted)
        carried = carried and not ends_in_nan([])  # fp16 can overflow by itself
    except Exception:  # a model with attention or masks of its own fails here in any way
        noted.clear()
    if not noted:
        found.obstacle = "it cannot take another function through transformers' attention interface"
    elif carried or len(noted) < len(found.layers):
        found.obstacle = "some of its layers mix tokens without attention, so rows would leak"
    # Such a model may also count tokens by their place in a micro-batch, which outgrows a row.
    reach = max(longest, 2**16)
    for masked_window, key_heads, head_dims, kwargs in noted:
        window = kwargs.get("sliding_window") or 0
        found.head_dims |= set(head_dims)
        found.cached += key_heads * sum(head_dims)
        found.narrowest_window = min(found.narrowest_window, window or float("inf"))
        found.attention_capped |= bool(kwargs.get("softcap"))
        found.attention_sinks |= kwargs.get("s_aux") is not None
        found.attention_dropout |= bool(kwargs.get("dropout"))
        if min(window or reach, reach) != min(masked_window or reach, reach):
            found.obstacle = "its attention window is known only to its own mask"
        if kwargs["is_causal"] is False:
            found.obstacle = "it reads text both ways, so rows have no work in common"
            found.sees_ahead = not found.objective.pools and _sees_ahead(model, ids)


def _sees_ahead(model: Any, ids: Tensor) -> bool:
    """Makes sure, since a module's flag may be wrong where its mask is right."""
    other = torch.cat([ids[:, :-1], ids[:, :1]], 1)
    first, second = (model.eval()(input_ids=each).logits[:, :-1] for each in (ids, other))
    model.train()
    return not torch.equal(first, second)


@torch.enable_grad()
def _reads_padding(model: Any, ids: Tensor, pad: int) -> bool:
    """XLNet's head reads the last position, and FNet takes no mask. A gradient shows it exactly."""
    ids = F.pad(ids + (ids == pad), (0, 2), value=pad)
    shift = torch.zeros(model.get_input_embeddings().embedding_dim, device=ids.device)
    shift.requires_grad_()

    def tap(_: nn.Module, args: Any, embeddings: Tensor) -> Tensor:
        return embeddings + (args[0] == pad)[..., None] * shift.to(embeddings)

    with model.get_input_embeddings().register_forward_hook(tap):
        logits = model(input_ids=ids, attention_mask=(ids != pad).long(), use_cache=False).logits
    return bool(torch.autograd.grad(logits[0, 0], shift)[0].nan_to_num().any())


def _chunk(model: Any, layers: list[str], config: Any) -> int:
    """Mamba-2's mixers state theirs. The delta rule's is fixed in its function."""
    parts = (part for name in layers for part in model.get_submodule(name).modules())
    stated = [size for part in parts if (size := vars(part).get("chunk_size"))]
    linear = "linear_attention" in (getattr(config, "layer_types", None) or ())
    return max(stated, default=DELTA_RULE_CHUNK if linear else 1)


def _rotary_limit(config: Any) -> float:
    """Past this length, dynamic and long rotary scaling follow the longest row of a batch."""
    rope = getattr(config, "rope_parameters", None) or {}
    limits = [float("inf")]
    for each in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        if each.get("rope_type") == "longrope":
            limits.append(each["original_max_position_embeddings"])
        elif each.get("rope_type") == "dynamic":
            limits.append(config.max_position_embeddings)
    return min(limits)
