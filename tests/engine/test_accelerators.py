"""The CUDA path on a CPU: interpreted kernels, the compiler's tracing, and graphs that re-run."""

import pytest
import torch

from engine_kit import assert_same_step, chats, fast_path, path_step, row, subject, true_step
from truetune.engine import graphs, layers
from truetune.engine.memory import Plan
from truetune.engine.paths import Workload

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU tests run the real thing"),
    # The interpreter also computes the rows past a tensor's end, which are never stored.
    pytest.mark.filterwarnings("ignore::RuntimeWarning:triton"),
]
pytest.importorskip("triton")


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"head_dim": 24}),
        ("gemma2", {"sliding_window": 140}),
        ("gpt_oss", {}),
    ],
)
def test_the_triton_kernels(family, changes):
    model, found = subject(family, "full", num_attention_heads=2, num_key_value_heads=1, **changes)
    rows = [*chats(3, prompt=200, turn=30), row([5, 6, 7])]
    true = true_step(model, rows)
    assert_same_step(path_step(fast_path(model, found, tiled=True), rows), true)


@pytest.fixture
def replaying(monkeypatch):
    """A graph's replay is its work on the same input tensors."""
    monkeypatch.setattr(graphs, "record", lambda work, pool: work)
    monkeypatch.setattr(graphs, "waits_for_host", lambda work: False)


def test_padded_shapes_serve_planned_and_unplanned_steps(replaying):
    path = fast_path(*subject(), graphed=True)
    planned = [chats(1 + seed, seed) for seed in range(20)]
    path.prepare(Workload(planned, 20, longest=100), budget=2**30, state_bytes=0)
    assert 1 < len(path.shapes) <= 8
    for rows in (planned[0], planned[7], chats(40, seed=99), [row(range(3, 103))] * 9):
        assert_same_step(path_step(path, rows), true_step(path.model, rows))


@pytest.mark.parametrize("method", ["lora", "full"])
def test_one_compilation_serves_every_layer_and_size(monkeypatch, method):
    compiled = []

    def backend(graph, inputs, **_):
        compiled.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    monkeypatch.setattr(
        layers, "compiled", lambda f: torch.compile(f, backend=backend, fullgraph=True)
    )
    model, found = subject("qwen2", method, num_hidden_layers=3, num_attention_heads=2)
    path = fast_path(model, found, tiled=True, compiled=True)
    for count, checkpointed in [(3, 0), (9, 2)]:
        path.plan = Plan(1000, checkpointed)
        assert_same_step(path_step(path, chats(count)), true_step(model, chats(count)))
    assert len(compiled) == 2  # a layer, and the cross-entropy
