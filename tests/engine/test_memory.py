import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from truetune import Stopped
from truetune.engine.memory import Costs, bytes_of, plan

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
