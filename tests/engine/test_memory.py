import weakref
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from engine_kit import CPU, row, subject
from truetune import Stopped
from truetune.engine.memory import Costs, bytes_of, kept_for_backward, plan
from truetune.engine.paths import Workload
from truetune.engine.plain import PlainPath

COSTS = Costs(fixed=10_000, layers=10, layer=10, layer_input=1, token=0, head=1)


def test_the_micro_batch_shrinks_before_any_layer_is_checkpointed():
    plans = [
        plan(COSTS, budget, 100, 1000, 64) for budget in (10**6, 50_000, 21_000, 20_000, 13_000)
    ]
    assert [(p.tokens, p.checkpointed) for p in plans] == [
        (1000, 0),
        (363, 0),
        (100, 0),
        (107, 3),
        (100, 10),
    ]


@given(st.integers(13_000, 200_000), st.integers(1, 2000))
def test_a_plan_fits_and_holds_the_longest_row(budget, wanted):
    made = plan(COSTS, budget, 100, wanted, 4096)
    assert made.tokens >= 100
    assert COSTS.peak(made.tokens, made.checkpointed, made.head_chunk) == made.peak <= budget


def test_a_row_that_cannot_fit_is_refused_with_the_ways_on():
    with pytest.raises(Stopped, match=r"out-of-memory.*--max-memory.*--max-length") as raised:
        plan(COSTS, 12_999, 100, 1000, 64)
    assert raised.value.findings[0].evidence["needed_bytes"] == 13_000


def test_views_count_once():
    whole = torch.zeros(100)
    assert bytes_of([whole, whole[:10], torch.zeros(5)]) == 420


def test_what_autograd_would_keep_is_counted_but_not_kept():
    weight, seen = torch.ones(100, requires_grad=True), []

    def forward():
        x = weight
        for _ in range(5):
            x = (x * weight).exp()
            seen.append(weakref.ref(x.untyped_storage()))
        assert [each() is not None for each in seen] == [False] * 4 + [True]

    assert kept_for_backward(forward, [weight]) == 5 * 400


MAMBA_2 = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_ssm": 64, "mamba_d_state": 8}


@pytest.mark.parametrize(("count", "length"), [(1, 512), (12, 20)])
@pytest.mark.parametrize(
    ("family", "changes"),
    [("llama", {}), ("qwen3_5_text", {}), ("falcon_h1", MAMBA_2 | {"mamba_chunk_size": 128})],
)
def test_the_plan_covers_layers_that_work_in_chunks(family, changes, count, length):
    path, rows = PlainPath(*subject(family, **changes), CPU), [row([5] * length)] * count
    path.prepare(Workload([rows], 1, length), budget=2**33, state_bytes=0)
    first = [rows[index] for index in next(path._micro_batches(rows))]
    kept = kept_for_backward(partial(path._forward, first), path.model.parameters())
    assert kept < 0.8 * path.plan.peak  # the rest is the backward pass's
    assert kept > 0.4 * path.plan.peak * length / path._room(length)
