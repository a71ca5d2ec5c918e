"""What attention by blocks does in its own backward pass. Models test the rest."""

from functools import partial

import pytest
import torch

from truetune.engine import block_attention, blocks
from truetune.engine.block_attention import Rule
from truetune.engine.memory import kept_for_backward

NODES = 80


@pytest.fixture
def tree(monkeypatch):
    monkeypatch.setattr(blocks, "QUERIES_ON_A_CPU", 32)
    return blocks.Blocks(torch.full((NODES,), NODES), torch.arange(NODES))


def drawn():
    generator = torch.Generator().manual_seed(0)
    shapes = (NODES, 4, 8), (NODES, 2, 8), (NODES, 2, 8), (4,)
    return [torch.randn(s, generator=generator, requires_grad=True) for s in shapes]


@pytest.mark.parametrize(("cap", "sinks"), [(0, False), (2.0, False), (0, True)])
def test_the_gradient_is_that_of_the_dropout_that_was_drawn(tree, cap, sinks):
    inputs, rule = drawn()[: 3 + sinks], Rule(0.3, cap=cap, dropout=0.4)

    def loss(q, k, v, sinks=None):
        torch.manual_seed(0)
        return block_attention.attend(q, k, v, sinks, tree, rule).double().square().sum()

    total = loss(*inputs)
    torch.manual_seed(1)
    stream = torch.get_rng_state()
    gradients = torch.autograd.grad(total, inputs)
    assert torch.equal(torch.get_rng_state(), stream)
    for index, gradient in enumerate(gradients):
        step = 0.01 * gradient / gradient.norm()
        up, down = (
            loss(*(x + sign * step if i == index else x for i, x in enumerate(inputs)))
            for sign in (1, -1)
        )
        assert (up - down).item() / 0.02 == pytest.approx(gradient.norm().item(), rel=1e-3)


def test_both_passes_start_with_the_largest_block(tree, monkeypatch):
    sizes, attend = [], block_attention._attend
    monkeypatch.setattr(
        block_attention, "_attend", lambda *a: sizes.append(len(a[1])) or attend(*a)
    )
    block_attention.attend(*drawn(), tree, Rule(0.3)).sum().backward()
    assert sizes == [96, 64, 32] * 2


def test_nothing_is_kept_but_the_inputs(tree):
    inputs = drawn()
    assert not kept_for_backward(partial(block_attention.attend, *inputs, tree, Rule(0.3)), inputs)
