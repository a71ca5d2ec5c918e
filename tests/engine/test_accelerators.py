"""The CUDA path on a CPU: flash attention's twin, the compiler's tracing, graphs that re-run."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend

import flash_twin
from engine_kit import (
    CPU,
    assert_same_step,
    chats,
    fast_path,
    path_step,
    row,
    subject,
    subject_in_4_bits,
    true_step,
)
from truetune.data.sharing import computed_tokens, walk
from truetune.engine import graphs, layers, routes, shortcuts
from truetune.engine.memory import Plan, kept_for_backward
from truetune.engine.paths import Workload
from truetune.engine.plain import PlainPath
from truetune.engine.tree import Size, Tree
from truetune.training.path_proof import proof_rows
from truetune.training.readiness import PROOF_ROW_LENGTH

TRUNK, PADDED = "the trunk read once", "padded rows by SDPA"
SHORTCUTS = [None, TRUNK, PADDED]


@pytest.fixture(autouse=True, scope="module")
def flash_on_the_cpu():
    with flash_twin.installed():
        yield


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3_text", "gpt2"])
def test_flash_attention_over_branches(family):
    model, found = subject(family, "full")
    rows = [*chats(), *chats(2), row([5, 6, 7, 8]), row([5, 6, 7])]
    true = true_step(model, rows)
    assert_same_step(path_step(fast_path(model, found, flash=True), rows), true)


@pytest.fixture(scope="module")
def llama():
    return subject("llama", "full")


@pytest.mark.parametrize("shortcut", [TRUNK, PADDED])
@settings(max_examples=25)
@given(
    trunk=st.lists(st.integers(3, 5), max_size=4),
    rests=st.lists(st.lists(st.integers(3, 5), min_size=2, max_size=6), min_size=1, max_size=6),
)
def test_a_shortcut_is_exact_on_any_tree(llama, shortcut, trunk, rests):
    rows, path = (
        [row(trunk + rest) for rest in rests],
        fast_path(*llama, flash=True, shortcut=shortcut),
    )
    assert_same_step(path_step(path, rows), true_step(path.model, rows))


@pytest.mark.parametrize("shortcut", [TRUNK, PADDED])
def test_a_shortcut_never_ignores_a_window(shortcut):
    path = fast_path(*subject("mistral"), flash=True, shortcut=shortcut)
    with pytest.raises(ValueError, match="window"):
        path_step(path, chats(prompt=30))


def test_a_trunk_read_once_is_not_gathered_for_each_branch():
    rows = [row([7] * 300 + [3 + n, 9, 9]) for n in range(60)]
    paths = (fast_path(*subject(), flash=True, shortcut=each) for each in (None, TRUNK))
    assert [path._sizes(Workload([rows], 1, 303))[0].reread for path in paths] == [59 * 300, 0]


def windows(*lengths):
    return [row([3 + n] + [9] * (length - 1)) for n, length in enumerate(lengths)]


@pytest.mark.parametrize(
    ("family", "rows", "backend", "chosen"),
    [
        ("llama", chats(32, prompt=500), "CUDNN_ATTENTION", TRUNK),
        ("mistral", chats(32, prompt=500), "CUDNN_ATTENTION", None),
        ("llama", chats(4, prompt=500, turn=200), "CUDNN_ATTENTION", None),
        ("llama", windows(2049, 2049, 2000), "CUDNN_ATTENTION", PADDED),
        ("llama", windows(2049, 2049, 2000), None, None),
        ("llama", windows(2049, 2049, 1000), "CUDNN_ATTENTION", None),
        ("llama", windows(200, 200), "CUDNN_ATTENTION", None),
    ],
)
def test_a_shortcut_is_tried_first_where_it_pays(monkeypatch, family, rows, backend, chosen):
    if backend:
        monkeypatch.setattr(shortcuts, "_sdpa_backend", lambda *_: getattr(SDPBackend, backend))
    monkeypatch.setattr(routes, "find_spec", lambda _: True)
    monkeypatch.setattr(routes, "FEWEST_WEIGHTS_TO_COMPILE", 0)
    workload = Workload([rows], 100, longest=max(len(each.ids) for each in rows))
    tried = routes.tuned(fast_path(*subject(family), flash=True), workload)
    without = [(None, True), (None, False)]
    assert [(t.shortcut, t.compiled) for t in tried] == [(chosen, True)] * bool(chosen) + without


def test_a_trunk_is_not_read_apart_unless_every_row_has_it():
    path, steps = fast_path(*subject(), flash=True), [chats(32, prompt=500)] * 20
    for first, chosen in [([], TRUNK), ([[*steps[0], row([1, 2, 3])]], None)]:
        workload = Workload(first + steps, 100, longest=600)
        assert shortcuts.shortcut(workload, path.found, CPU) == chosen


def test_flash_attention_keeps_no_gathered_keys():
    path = fast_path(*subject(), flash=True)
    size, weights = Size(32, targets=1, reread=0, branches=1), list(path.model.parameters())
    kept = []
    for each in (size, size._replace(reread=3000)):
        with path._installed(compiled=False):
            kept.append(kept_for_backward(partial(path._hidden, path._filler(each), each), weights))
    assert kept[1] - kept[0] == 3000 * 8  # their indices


def test_gathered_keys_count_in_the_memory_plan():
    path, step = fast_path(*subject(), flash=True), chats(60, prompt=300, turn=2)
    passes = []
    for budget in (2**30, 2**24):
        path.prepare(Workload([step], 1, longest=310), budget, state_bytes=0)
        passes.append((path.plan.tokens >= computed_tokens(walk(step)), path.passes(step) > 1))
    assert passes == [(True, False), (True, True)]


@pytest.fixture
def replaying(monkeypatch):
    """A graph's replay is its work on the same input tensors."""
    monkeypatch.setattr(graphs, "record", lambda work, pool: work)
    monkeypatch.setattr(graphs, "waits_for_host", lambda work: False)


@pytest.mark.parametrize("shortcut", SHORTCUTS)
def test_padded_shapes_serve_planned_and_unplanned_steps(replaying, shortcut):
    path = fast_path(*subject(), flash=True, graphed=True, shortcut=shortcut)
    planned = [chats(1 + seed, seed) for seed in range(20)]
    path.prepare(Workload(planned, 20, longest=100), budget=2**30, state_bytes=0)
    assert 1 < len(path.shapes) <= 8
    mixed = [*chats(9, seed=1), *chats(9, seed=2)]
    for rows in (planned[0], planned[7], chats(40, seed=99), mixed, [row(range(3, 103))] * 9):
        assert_same_step(path_step(path, rows), true_step(path.model, rows))


@pytest.mark.parametrize("shortcut", SHORTCUTS)
def test_with_dropout_a_proof_still_meets_the_padded_shapes(replaying, monkeypatch, shortcut):
    path = fast_path(
        *subject(options={"dropout": 0.3}), flash=True, graphed=True, shortcut=shortcut
    )
    path.prepare(Workload([chats(9)], 20, longest=100), budget=2**30, state_bytes=0)
    sizes, work = [], path._work
    monkeypatch.setattr(path, "_work", lambda *args: sizes.append(args[1]) or work(*args))
    path.model.eval()
    assert_same_step(path_step(path, chats(2)), true_step(path.model, chats(2)))
    assert set(sizes) <= set(path.shapes)


@pytest.mark.parametrize("shortcut", SHORTCUTS)
def test_a_step_too_large_for_memory_is_replayed_in_parts(replaying, shortcut):
    path, step = (
        fast_path(*subject(), flash=True, graphed=True, shortcut=shortcut),
        windows(*[90] * 30),
    )
    path.prepare(Workload([step], 20, longest=90), budget=2**23, state_bytes=0)
    assert 1 < path.passes(step) < len(step)
    assert_same_step(path_step(path, step), true_step(path.model, step))


@pytest.mark.parametrize("prompt", [20, 90, 180, 300, 700])
@pytest.mark.parametrize("count", [5, 40])
def test_the_proof_has_a_trunk_to_try(replaying, prompt, count):
    step = [row([7] * prompt + [3 + n, 9], "." * (prompt + 1) + "T") for n in range(count)]
    path = fast_path(*subject(), flash=True, graphed=True, shortcut=TRUNK)
    path.prepare(Workload([step], 20, longest=prompt + 2), budget=2**30, state_bytes=0)
    ((branches, _),) = path._micro_batches(proof_rows(step, PROOF_ROW_LENGTH["cuda"], [], False))
    assert Tree.grow(branches).trunk >= 10


@pytest.fixture
def compiled(monkeypatch):
    """The graphs traced. Each is split into its two passes as the real compiler would."""
    traced = []

    def backend(graph, inputs, **_):
        traced.append(graph)
        return torch._dynamo.lookup_backend("aot_eager_decomp_partition")(graph, inputs)

    torch.compiler.reset()
    monkeypatch.setattr(
        layers, "compiled", lambda f: torch.compile(f, backend=backend, fullgraph=True)
    )
    return traced


@pytest.mark.parametrize(
    ("method", "shortcut"), [("lora", None), ("full", None), ("lora", TRUNK), ("lora", PADDED)]
)
def test_one_compilation_serves_every_layer_and_size(compiled, method, shortcut):
    model, found = subject("qwen2", method, num_hidden_layers=3, num_attention_heads=2)
    path = fast_path(model, found, flash=True, compiled=True, shortcut=shortcut)
    path.prepare(Workload([chats(9)], 1, longest=50), budget=2**30, state_bytes=0)
    for count, checkpointed in [(3, 0), (2 if shortcut == PADDED else 1, 0), (9, 2)]:
        path.plan = Plan(1000, checkpointed)
        assert_same_step(path_step(path, chats(count)), true_step(model, chats(count)))
    assert len(compiled) == 2  # a layer, and the cross-entropy


def test_compiled_layers_keep_no_unpacked_weights(compiled, tmp_path):
    shape = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 3}
    model, found = subject_in_4_bits(tmp_path, **shape)
    true = path_step(PlainPath(model, found, CPU), chats())
    path = fast_path(model, found, flash=True, compiled=True)
    path.prepare(Workload([chats()], 1, longest=50), budget=2**30, state_bytes=0)
    assert_same_step(path_step(path, chats()), true)
    assert len(compiled) == 2
    assert path._costs(0, token=0, head=0).fixed < 4 * 3 * 128 * 512  # one layer's, unpacked
