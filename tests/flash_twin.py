"""Flash attention's two kernels for the CPU, by their contract, to test all around them."""

from contextlib import contextmanager
from itertools import pairwise

import torch


def segments(q, k, query_bounds, key_bounds, max_q, max_k, causal, scale, **window):
    """Each segment's queries, keys and masked scores, [heads, queries, keys]."""
    assert query_bounds.dtype == key_bounds.dtype == torch.int32
    left, right = window["window_size_left"], 0 if causal else window["window_size_right"]
    for (a, b), (c, d) in zip(pairwise(query_bounds), pairwise(key_bounds), strict=True):
        assert b - a <= max_q
        assert d - c <= max_k
        assert (a == b) == (c == d)
        behind = torch.arange(d - c - (b - a), d - c)[:, None] - torch.arange(d - c)
        seen = ((-behind <= right) | (right < 0)) & ((behind <= left) | (left < 0))
        scores = torch.einsum("qhd,khd->hqk", q[a:b], k[c:d]) * scale
        yield slice(a, b), slice(c, d), scores.where(seen, -torch.inf)


def for_each_head(q, *shared):
    return [x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, *shared)]


def unwritten(*like):
    """What the kernels leave outside every segment."""
    return [torch.full_like(x, torch.nan) for x in like]


def forward(q, k, v, query_bounds, key_bounds, max_q, max_k, dropout, causal, debug, **rule):
    dtype, (q, k, v) = q.dtype, for_each_head(q, k, v)
    out, lse = unwritten(q, q[..., 0].T.contiguous())
    for own, keys, scores in segments(q, k, query_bounds, key_bounds, max_q, max_k, causal, **rule):
        out[own] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v[keys])
        lse[:, own] = scores.logsumexp(-1)
    return out.to(dtype), lse, *(q.new_empty(0) for _ in range(3))


def backward(d_out, q, k, v, out, lse, *given, **rule):
    """As the kernel does, it takes `out` and `lse` on trust, and reads them as contiguous."""
    *bounds, _, causal, _, _ = given
    assert lse.is_contiguous()
    dtype, key_heads, (q, k, v, d_out) = q.dtype, k.shape[1], for_each_head(q, k, v, d_out)
    dq, dk, dv = unwritten(q, k, v)
    for own, keys, scores in segments(q, k, *bounds, causal, **rule):
        chances = (scores - lse[:, own, None]).exp()
        d_chances = torch.einsum("qhd,khd->hqk", d_out[own], v[keys])
        mean = (d_out[own] * out[own]).sum(-1).T[..., None]
        d_scores = chances * (d_chances - mean) * rule["scale"]
        dq[own] = torch.einsum("hqk,khd->qhd", d_scores, k[keys])
        dk[keys] = torch.einsum("hqk,qhd->khd", d_scores, q[own])
        dv[keys] = torch.einsum("hqk,qhd->khd", chances, d_out[own])
    return dq.to(dtype), *(d.unflatten(1, (key_heads, -1)).sum(2).to(dtype) for d in (dk, dv))


@contextmanager
def installed():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(
            "_flash_attention_forward", torch.autocast("cpu", enabled=False)(forward), "CPU"
        )
        library.impl("_flash_attention_backward", backward, "CPU")
        yield
