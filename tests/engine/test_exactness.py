"""The fast and the plain path against the unmodified model, run a row at a time."""

from itertools import product

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from engine_kit import (
    CPU,
    assert_same_step,
    chats,
    fast_path,
    gradient_error,
    path_step,
    row,
    subject,
    true_step,
)
from truetune.data.sharing import walk
from truetune.engine.blocks import Blocks, Chain
from truetune.engine.machine import Machine
from truetune.engine.memory import Plan
from truetune.engine.plain import PlainPath
from truetune.engine.tree import Tree

DENSE = ["llama", "qwen2", "qwen3", "mistral", "gemma2", "gemma3_text"]
DENSE += ["phi3", "granite", "cohere", "olmo2", "gpt2"]


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("family", [*DENSE, "qwen3_moe", "gpt_oss"])
def test_the_fast_path_gives_the_true_loss_and_gradient(family, method):
    model, found = subject(family, method)
    rows = chats()
    true = true_step(model, rows)
    assert not found.obstacle
    path = fast_path(model, found)
    assert (path.using.folding is not None) == (method == "lora")
    assert_same_step(path_step(path, rows), true)


@pytest.mark.parametrize(
    ("family", "onednn"),
    [*product(["llama", "mistral"], [True, False]), ("gemma2", False), ("gpt_oss", False)],
)
def test_rows_longer_than_an_attention_block(family, onednn):
    model, found = subject(family)
    rows = [*chats(3, prompt=300, turn=60), *chats(3, seed=1, prompt=100)]
    true = true_step(model, rows)
    assert_same_step(path_step(fast_path(model, found, onednn=onednn), rows), true)


@pytest.mark.parametrize("window", [None, 110, 5])
def test_branches_that_share_little_attend_causally(window):
    model, found = subject("mistral", sliding_window=window)
    own = [range(start, start + length) for start, length in [(9, 95), (20, 130), (30, 100)]]
    rows = [*(row([5, 6, 7, *each]) for each in own), row(range(8, 99)), *chats(2)]
    tree = Tree.grow(walk(rows))
    parts = Blocks(*map(torch.tensor, (tree.ends, tree.positions))).within(window or 0, True)
    assert sum(isinstance(part, Chain) for part in parts) == {None: 4, 110: 3, 5: 0}[window]
    true = true_step(model, rows)
    assert_same_step(path_step(fast_path(model, found, onednn=False), rows), true)


@pytest.mark.parametrize("head_dim", [16, 32])  # bf16 holds only the first one's scale
@pytest.mark.parametrize("method", ["lora", "full"])
def test_bf16_gradients_are_as_close_to_float32_as_plain_ones(method, head_dim):
    # Large weights make attention sharp, which is where rounded scores would show.
    model, found = subject(method=method, hidden_size=64, head_dim=head_dim, initializer_range=0.25)
    machine, rows = Machine(torch.device("cpu"), "bf16"), chats(3, prompt=280, turn=30)
    for parameter in model.parameters():
        if not parameter.requires_grad:
            parameter.data = parameter.data.bfloat16()
    true = true_step(model, rows)
    noise = gradient_error(path_step(PlainPath(model, found, machine), rows), true)
    assert gradient_error(path_step(fast_path(model, found, machine), rows), true) < 1.5 * noise


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe", "lfm2", "qwen3_5_text"])
def test_the_plain_path_gives_the_true_loss_and_gradient(family):
    model, found = subject(family)
    rows = chats()
    assert_same_step(path_step(PlainPath(model, found, CPU), rows), true_step(model, rows))


def test_a_routers_balancing_loss_is_counted_where_the_config_asks():
    model, found = subject("qwen3_moe", "full", output_router_logits=True, router_aux_loss_coef=0.5)
    rows = chats()
    assert "balancing" in found.obstacle
    assert_same_step(path_step(PlainPath(model, found, CPU), rows), true_step(model, rows))


@pytest.fixture(
    scope="module",
    params=[("gemma2", False), ("gemma3_text", False), ("gemma3_text", True)],
    ids=str,
)
def windowed(request):
    family, onednn = request.param
    return fast_path(*subject(family), onednn=onednn)


ODD_BATCHES = {
    "one row": [row([5, 6, 7, 8])],
    "the shortest row": [row([5, 6]), row([7, 8, 9])],
    "identical rows": [row([5, 6, 7, 8], "..TT")] * 3,
    "same tokens, other targets": [row([5, 6, 7, 8], "..TT"), row([5, 6, 7, 8], ".T..")],
    "a prefix of another": [row([5, 6, 7, 8, 9, 10]), row([5, 6, 7]), row([5, 6, 7, 8])],
    "nothing shared": [row([5, 6, 7]), row([8, 9, 10, 11]), row([12, 13, 14])],
    "answers from one node": [row([5, 6, answer], "..T") for answer in (7, 8, 7)],
    "many turns": [row(list(range(3, 83)), "..TT." * 16)] * 2 + chats(2),
    "a target at position 0": [row([5, 6, 7], "T.T"), row([8, 9, 10], "TTT")],
    "rows without targets": [row([5, 6, 7], "..."), row([4], "T"), row([5, 6, 8], ".TT")],
}


@pytest.mark.parametrize("rows", ODD_BATCHES.values(), ids=ODD_BATCHES)
def test_odd_batches(windowed, rows):
    assert_same_step(path_step(windowed, rows), true_step(windowed.model, rows))


# Three tokens make shared prefixes, repeats and nested rows common.
TOKENS = st.lists(st.tuples(st.integers(3, 5), st.sampled_from("T.")), min_size=1, max_size=14)


@given(st.lists(TOKENS, min_size=1, max_size=6), st.integers(1, 40), st.integers(0, 2))
def test_any_batch_however_it_is_cut(windowed, drawn, tokens, checkpointed):
    rows = [row([i for i, _ in each], "".join(mark for _, mark in each)) for each in drawn]
    assume(any(len({*r.ids[: r.target_positions.max(initial=0)]}) > 1 for r in rows))
    windowed.plan = Plan(tokens, checkpointed, head_chunk=1 + tokens % 5)
    assert_same_step(path_step(windowed, rows), true_step(windowed.model, rows))


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("checkpointed", [0, 1, 2])
@pytest.mark.parametrize("tokens", [1, 45, 1000])
def test_micro_batches_and_checkpointing_leave_the_gradient_alone(method, tokens, checkpointed):
    model, found = subject(method=method)
    rows = chats(7)
    true = true_step(model, rows)
    for path in (PlainPath(model, found, CPU), fast_path(model, found)):
        path.plan = Plan(tokens, checkpointed, head_chunk=7)
        assert_same_step(path_step(path, rows), true)


def test_checkpointing_repeats_the_same_dropout():
    model, found = subject(options={"dropout": 0.3}, attention_dropout=0.2)
    path, steps = fast_path(model, found), []
    for seed, checkpointed in [(0, 0), (0, 2), (1, 0)]:
        torch.manual_seed(seed)
        path.plan = Plan(1000, checkpointed)
        steps.append(path_step(path, chats()))
    assert_same_step(steps[1], steps[0])
    assert abs(steps[2][0] - steps[0][0]) > 1e-4


def test_the_model_is_called_at_its_root_where_a_wrapper_would_hook():
    model, found = subject()
    calls = []
    model.register_forward_pre_hook(lambda *_: calls.append("root"))
    path_step(fast_path(model, found), chats())
    assert calls == ["root"]


def test_the_plain_path_does_not_pad_many_short_rows_to_one_long_one():
    path = PlainPath(*subject(), CPU)
    rows = [row(range(3, 3 + length)) for length in (5, 100, 6, 98, 5, 7)]
    assert list(path._micro_batches(rows)) == [[1, 3], [5, 2, 0, 4]]
    assert_same_step(path_step(path, rows), true_step(path.model, rows))
