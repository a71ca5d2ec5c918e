"""Triton kernels for attention over a prefix tree. `attention.py` holds their plain twin.

Nodes are in depth-first order, so query i sees key j just when j <= i < ends[j]. No key is
gathered or copied: each program follows its row of a tile table (see `tiled_attention.py`).
Log-sum-exps are in base 2.
"""

# Triton reads annotations as kernel types, and has none for tensors or descriptors.
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _load(tensor, start, head, ROWS: tl.constexpr, DIM: tl.constexpr):
    return tensor.load([start, head, 0]).reshape(ROWS, DIM)


@triton.jit
def _store(tensor, start, head, tile):
    tensor.store([start, head, 0], tile.to(tensor.dtype).reshape(tile.shape[0], 1, tile.shape[1]))


@triton.jit
def _plan(table, width, slot, OUTER: tl.constexpr):
    """A program's first node, its tiles, and where its masked tiles and its full ones end."""
    row = table + slot * width
    return tl.load(row) * OUTER, row + 3, (0, tl.load(row + 1), tl.load(row + 2))


@triton.jit
def _visible(queries, keys, ends, positions, nodes, WINDOW: tl.constexpr):
    seen = (keys <= queries) & (queries < tl.load(ends + keys, keys < nodes, 0))
    if WINDOW > 0:
        query_at = tl.load(positions + queries, queries < nodes, 0)
        seen &= query_at - tl.load(positions + keys, keys < nodes, 0) < WINDOW
    return seen


@triton.jit
def _scores(a, b, SCALE: tl.constexpr, CAP: tl.constexpr):
    """Not yet multiplied by SCALE, which the exponent takes for free."""
    scores = tl.dot(a, b.T)
    if CAP > 0:
        scores = (CAP / SCALE) * (2 * tl.sigmoid(scores * (2 * SCALE / CAP)) - 1)
    return scores


@triton.jit
def _score_gradient(weights, d_weights, delta, scores, SCALE: tl.constexpr, CAP: tl.constexpr):
    d_scores = weights * (d_weights - delta)
    if CAP > 0:
        tanh = scores * (SCALE / CAP)
        d_scores *= 1 - tanh * tanh
    return d_scores


@triton.jit(do_not_specialize=["width"])
def forward(
    Q, K, V, Out, lse, sinks, ends, positions, table, width, nodes,
    GROUP: tl.constexpr, DIM: tl.constexpr, SCALE: tl.constexpr, CAP: tl.constexpr,
    WINDOW: tl.constexpr, OUTER: tl.constexpr, INNER: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0)
    start, tiles, bounds = _plan(table, width, tl.program_id(1), OUTER)
    queries = start + tl.arange(0, OUTER)
    q = _load(Q, start, head, OUTER, DIM)
    out = tl.zeros([OUTER, DIM], tl.float32)
    # A finite peak keeps a query that sees nothing in its first tile from turning into NaN.
    peak, total = tl.full([OUTER], -1e30, tl.float32), tl.zeros([OUTER], tl.float32)
    if sinks is not None:
        peak, total = total + tl.load(sinks + head).to(tl.float32) * LOG2_E, total + 1
    for full in tl.static_range(2):
        for index in range(bounds[full], bounds[full + 1]):
            at = tl.load(tiles + index) * INNER
            scores = _scores(q, _load(K, at, head // GROUP, INNER, DIM), SCALE, CAP)
            if not full:
                keys = at + tl.arange(0, INNER)
                seen = _visible(queries[:, None], keys[None, :], ends, positions, nodes, WINDOW)
                scores = tl.where(seen, scores, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1) * (SCALE * LOG2_E))
            weights = tl.exp2(scores * (SCALE * LOG2_E) - new_peak[:, None])
            fade = tl.exp2(peak - new_peak)
            peak, total = new_peak, total * fade + tl.sum(weights, 1)
            v = _load(V, at, head // GROUP, INNER, DIM)
            out = tl.dot(weights.to(v.dtype), v, out * fade[:, None])
    _store(Out, start, head, out / total[:, None])
    tl.store(lse + head * nodes + queries, peak + tl.log2(total), queries < nodes)


@triton.jit
def _key_gradients(
    Q, K, V, DOut, DK, DV, lse, delta, ends, positions, table, width, nodes, slot, key_head,
    GROUP: tl.constexpr, DIM: tl.constexpr, SCALE: tl.constexpr, CAP: tl.constexpr,
    WINDOW: tl.constexpr, OUTER: tl.constexpr, INNER: tl.constexpr,
):  # fmt: skip
    start, tiles, bounds = _plan(table, width, slot, OUTER)
    keys = start + tl.arange(0, OUTER)
    k, v = _load(K, start, key_head, OUTER, DIM), _load(V, start, key_head, OUTER, DIM)
    dk, dv = tl.zeros([OUTER, DIM], tl.float32), tl.zeros([OUTER, DIM], tl.float32)
    for full in tl.static_range(2):
        for index in range(bounds[full] * GROUP, bounds[full + 1] * GROUP):
            at, head = tl.load(tiles + index // GROUP) * INNER, key_head * GROUP + index % GROUP
            queries = tl.multiple_of(at, INNER) + tl.arange(0, INNER)
            q, d_out = _load(Q, at, head, INNER, DIM), _load(DOut, at, head, INNER, DIM)
            norm = tl.load(lse + head * nodes + queries, queries < nodes, 0)[None, :]
            shift = tl.load(delta + head * nodes + queries, queries < nodes, 0)[None, :]
            scores = _scores(k, q, SCALE, CAP)
            weights = tl.exp2(scores * (SCALE * LOG2_E) - norm)
            if not full:
                seen = _visible(queries[None, :], keys[:, None], ends, positions, nodes, WINDOW)
                weights = tl.where(seen, weights, 0)
            dv = tl.dot(weights.to(q.dtype), d_out, dv)
            d_scores = _score_gradient(weights, tl.dot(v, d_out.T), shift, scores, SCALE, CAP)
            dk = tl.dot(d_scores.to(q.dtype), q, dk)
    _store(DK, start, key_head, dk * SCALE)
    _store(DV, start, key_head, dv)


@triton.jit
def _query_gradients(
    Q, K, V, DOut, DQ, lse, delta, ends, positions, table, width, nodes, slot, head,
    GROUP: tl.constexpr, DIM: tl.constexpr, SCALE: tl.constexpr, CAP: tl.constexpr,
    WINDOW: tl.constexpr, OUTER: tl.constexpr, INNER: tl.constexpr,
):  # fmt: skip
    start, tiles, bounds = _plan(table, width, slot, OUTER)
    queries = start + tl.arange(0, OUTER)
    q, d_out = _load(Q, start, head, OUTER, DIM), _load(DOut, start, head, OUTER, DIM)
    norm = tl.load(lse + head * nodes + queries, queries < nodes, 0)[:, None]
    shift = tl.load(delta + head * nodes + queries, queries < nodes, 0)[:, None]
    dq = tl.zeros([OUTER, DIM], tl.float32)
    for full in tl.static_range(2):
        for index in range(bounds[full], bounds[full + 1]):
            at = tl.load(tiles + index) * INNER
            k, v = _load(K, at, head // GROUP, INNER, DIM), _load(V, at, head // GROUP, INNER, DIM)
            scores, d_weights = _scores(q, k, SCALE, CAP), tl.dot(d_out, v.T)
            weights = tl.exp2(scores * (SCALE * LOG2_E) - norm)
            if not full:
                keys = at + tl.arange(0, INNER)
                seen = _visible(queries[:, None], keys[None, :], ends, positions, nodes, WINDOW)
                weights = tl.where(seen, weights, 0)
            d_scores = _score_gradient(weights, d_weights, shift, scores, SCALE, CAP)
            dq = tl.dot(d_scores.to(k.dtype), k, dq)
    _store(DQ, start, head, dq * SCALE)


@triton.jit(do_not_specialize=["width", "blocks"])
def backward(
    QOuter, KOuter, VOuter, DOutOuter, QInner, KInner, VInner, DOutInner, DQ, DK, DV,
    lse, delta, ends, positions, by_query, by_key, width, blocks, nodes,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, SCALE: tl.constexpr,
    CAP: tl.constexpr, WINDOW: tl.constexpr, OUTER: tl.constexpr, INNER: tl.constexpr,
):  # fmt: skip
    """One launch, keys first: a shared prefix's long programs then overlap with all the rest."""
    KEY_HEADS: tl.constexpr = HEADS // GROUP
    program = tl.program_id(0)
    if program < blocks * KEY_HEADS:
        _key_gradients(
            QInner, KOuter, VOuter, DOutInner, DK, DV, lse, delta, ends, positions, by_key, width,
            nodes, program // KEY_HEADS, program % KEY_HEADS,
            GROUP, DIM, SCALE, CAP, WINDOW, OUTER, INNER,
        )  # fmt: skip
    else:
        program -= blocks * KEY_HEADS
        _query_gradients(
            QOuter, KInner, VInner, DOutOuter, DQ, lse, delta, ends, positions, by_query, width,
            nodes, program // HEADS, program % HEADS,
            GROUP, DIM, SCALE, CAP, WINDOW, OUTER, INNER,
        )  # fmt: skip
