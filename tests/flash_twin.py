"""Flash attention's two kernels for the CPU, by their contract, to test all around them."""

from contextlib import contextmanager
from itertools import pairwise

import torch


def attention(q, k, v, query_bounds, key_bounds, max_q, max_k, scale, window_size_left, **_):
    assert query_bounds.dtype == key_bounds.dtype == torch.int32
    assert query_bounds[-1] == len(q)
    outs = []
    for (a, b), (c, d) in zip(pairwise(query_bounds), pairwise(key_bounds), strict=True):
        assert b - a <= max_q
        assert d - c <= max_k
        keys, values = (x[c:d].repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        behind = torch.arange(d - c - (b - a), d - c)[:, None] - torch.arange(d - c)
        seen = (behind >= 0) & ((behind <= window_size_left) | (window_size_left < 0))
        scores = torch.einsum("qhd,khd->hqk", q[a:b], keys) * scale
        outs.append(
            torch.einsum("hqk,khd->qhd", scores.where(seen, -torch.inf).softmax(-1), values)
        )
    return torch.cat(outs)


def forward(q, k, v, query_bounds, key_bounds, max_q, max_k, dropout, causal, debug, **rule):
    out = attention(q, k, v, query_bounds, key_bounds, max_q, max_k, **rule)
    return out, q.new_zeros(q.shape[1], len(q)), *(q.new_empty(0) for _ in range(3))


def backward(d_out, q, k, v, out, lse, query_bounds, key_bounds, max_q, max_k, *_, **rule):
    def attend(*inputs):
        return attention(*inputs, query_bounds, key_bounds, max_q, max_k, **rule)

    dq, dk, dv = torch.func.vjp(attend, q, k, v)[1](d_out)
    dk[key_bounds[-1] :] = dv[key_bounds[-1] :] = torch.nan  # the kernel leaves these unwritten
    return dq, dk, dv


@contextmanager
def installed():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield
