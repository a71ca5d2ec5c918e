"""oneDNN's tree attention against an explicit softmax in float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from engine_kit import row
from truetune.data.sharing import walk
from truetune.engine import blocks, cpu_attention
from truetune.engine.tree import Tree

pytestmark = pytest.mark.skipif(not cpu_attention.supports(torch.device("cpu")), reason="no oneDNN")
SCALE = 0.3


def forked(trunk, branches):
    tree = Tree.grow(
        walk([row([3] * trunk + [4 + n] * (own + 1)) for n, own in enumerate(branches)])
    )
    return blocks.Blocks(torch.tensor(tree.ends), torch.tensor(tree.positions))


def drawn(tree, group=3, value_dim=16):
    """Queries, keys, values and the output's gradient."""
    generator = torch.Generator().manual_seed(0)
    shapes = (2 * group, 16), (2, 16), (2, value_dim), (2 * group, value_dim)
    return [torch.randn(len(tree.ends), *s, generator=generator) for s in shapes]


def mask(tree, window):
    nodes = torch.arange(len(tree.ends))
    seen = (nodes <= nodes[:, None]) & (nodes[:, None] < tree.ends)
    return seen & (tree.positions[:, None] - tree.positions < (window or len(nodes)))


def sdpa(q, k, v, tree, scale, window):
    """The unmodified model's kernel, whose rounding is the yardstick."""
    inputs = (x.transpose(0, 1)[None] for x in (q, k, v))
    out = F.scaled_dot_product_attention(*inputs, mask(tree, window), scale=scale, enable_gqa=True)
    return out[0].transpose(0, 1)


def explicit(q, k, v, tree, scale, window):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = (torch.einsum("qhd,khd->hqk", q, k) * scale).where(mask(tree, window), -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)


def results(attend, tensors, dtype, tree, window=0):
    *inputs, d_out = (x.to(dtype, copy=True).requires_grad_() for x in tensors)
    out = attend(*inputs, tree, SCALE, window)
    assert out.dtype == dtype
    return [out.detach(), *torch.autograd.grad(out, inputs, d_out)]


def error(attend, tensors, dtype, tree, window=0):
    true = results(explicit, tensors, torch.float64, tree, window)
    pairs = zip(results(attend, tensors, dtype, tree, window), true, strict=True)
    return max(float(((a - b).norm() / b.norm().clamp(min=1)).nan_to_num(1)) for a, b in pairs)


@given(
    trunk=st.integers(0, 300),
    branches=st.lists(st.integers(1, 120), min_size=1, max_size=4),
    window=st.sampled_from([0, 2, 40]),
    group=st.integers(1, 3),
    value_dim=st.sampled_from([8, 16]),
    keys_in_a_tile=st.sampled_from([32, 96, 2048]),
)
def test_any_tree_however_it_is_tiled(trunk, branches, window, group, value_dim, keys_in_a_tile):
    tree = forked(trunk, branches)
    tensors = drawn(tree, group, value_dim)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "KEYS_IN_A_TILE", keys_in_a_tile)
        assert error(cpu_attention.attend, tensors, torch.float32, tree, window) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("lead", [-3000, -90, 12, 25, 40, 44, 48, 70, 150, 3000])
@pytest.mark.parametrize("leaders", [slice(0, 1), slice(60, 62), slice(None)], ids=str)
def test_keys_that_score_far_from_a_querys_own(lead, leaders, dtype, monkeypatch):
    monkeypatch.setattr(blocks, "KEYS_IN_A_TILE", 32)
    tree = forked(50, [30, 40])
    q, k, *_ = tensors = drawn(tree)
    q[..., 0], k[..., 0] = 10, 0
    k[leaders, :, 0] = lead / (10 * SCALE)
    noise = error(sdpa, tensors, dtype, tree)
    assert error(cpu_attention.attend, tensors, dtype, tree) < max(1e-4, 1.5 * noise)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("sharpness", [1, 8, 64])
def test_16_bits_lose_about_as_much_as_in_sdpa(dtype, sharpness):
    tree = forked(200, [90, 30])
    tensors = drawn(tree)
    tensors[0] *= sharpness
    noise = error(sdpa, tensors, dtype, tree)
    assert error(cpu_attention.attend, tensors, dtype, tree) < 1.5 * noise


@pytest.mark.parametrize("sharpness", [1, 64, 10_000])
def test_without_a_gradient_the_output_is_as_close(sharpness):
    tree = forked(200, [90, 30])
    q, k, v, _ = drawn(tree)
    inputs = q * sharpness, k, v
    true = explicit(*(x.double() for x in inputs), tree, SCALE, 0)
    own, stock = (
        (attend(*(x.bfloat16() for x in inputs), tree, SCALE, 0) - true).norm()
        for attend in (cpu_attention.attend, sdpa)
    )
    assert own < 1.5 * stock


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("which", range(3), ids="qkv".__getitem__)
def test_an_input_that_is_not_finite_shows_in_the_output(which, bad, dtype):
    tree = forked(20, [10, 10])
    tensors = drawn(tree)
    tensors[which][5, 0, 0] = bad
    assert not results(cpu_attention.attend, tensors, dtype, tree)[0][5].isfinite().all()


def test_masks_and_kernels_grow_no_faster_than_a_row():
    short, long = (forked(nodes, [1]).tiles(0, 3, torch.float32) for nodes in (2000, 20000))
    assert sum(t.seen.numel() for t in long) < 11 * sum(t.seen.numel() for t in short)
    assert len({(t.queries.stop - t.queries.start, len(t.keys)) for t in long}) <= 10
