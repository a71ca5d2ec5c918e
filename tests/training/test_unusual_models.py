"""Models with layers that take no adapter, or with limits stated in their own way."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from torch import nn
from transformers import AutoConfig, AutoModel
from transformers.models.llama import modeling_llama

import tiny
import truetune
from engine_kit import CPU, row
from training_kit import SUMS, check, chosen, stopping_finding, train
from truetune import UsageError
from truetune.engine import adapters
from truetune.engine.lean_optimizer import LeanOptimizer
from truetune.engine.loading import Checkpoint
from truetune.engine.objectives import ClassLabel
from truetune.engine.plain import PlainPath
from truetune.engine.survey import survey
from truetune.progress import Observer

TEXTS = [{"text": f"Item {n} is {'good' if n % 2 else 'bad'}.", "label": n % 2} for n in range(16)]
XLNET = {"d_model": 32, "n_layer": 1, "n_head": 2, "d_inner": 32, "vocab_size": tiny.VOCAB}
MLP = modeling_llama.LlamaMLP


def llama_with(mlp, monkeypatch, folder):
    monkeypatch.setattr(modeling_llama, "LlamaMLP", mlp)
    return tiny.save(folder)


def adapted(run):
    return list(load_file(run / "model" / "adapter_model.safetensors"))


class Choosing(MLP):
    """As an indexer does, `chooser` only decides what is kept."""

    def __init__(self, config):
        super().__init__(config)
        self.chooser = nn.Linear(config.hidden_size, config.hidden_size)

    def forward(self, x):
        return super().forward(x) * (self.chooser(x) > 0)


def test_a_layer_that_only_chooses_takes_no_adapter(monkeypatch, tmp_path):
    run = train(llama_with(Choosing, monkeypatch, tmp_path / "m"), tmp_path / "run")
    assert chosen(run, "left out") == "2 layers"
    assert len(adapted(tmp_path / "run")) == 2 * 7 * 2


@pytest.mark.parametrize(
    ("family", "method", "choice"),
    [
        ("longformer", "lora", ("left out", "3 layers")),
        ("longformer", "full", ("frozen", "6 tensors")),
        ("big_bird", "lora", ("left out", "1 layer")),
    ],
)
def test_an_encoders_idle_layers_are_left_out(tmp_path, family, method, choice):
    model = tiny.save_encoder(tmp_path, family, attention_window=8)
    assert chosen(check(model, TEXTS, task="classify", method=method), choice[0]) == choice[1]


def test_a_layer_that_matters_but_gets_no_gradient_still_stops_the_run(monkeypatch, tmp_path):
    class Cut(MLP):
        def forward(self, x):
            return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x).detach())

    finding = stopping_finding(llama_with(Cut, monkeypatch, tmp_path / "m"), tmp_path / "run")
    assert finding.code == "no-gradient"
    assert all("up_proj" in name for name in finding.evidence["tensors"])


class Routed(nn.Module):
    """More experts than a few tokens reach, each a module of its own."""

    def __init__(self, config):
        super().__init__()
        self.router = nn.Linear(config.hidden_size, 40)
        self.experts = nn.ModuleList(MLP(config) for _ in range(40))

    def forward(self, x):
        shares, picks = self.router(x).softmax(-1).max(-1)
        out = torch.zeros_like(x)
        for pick in picks.unique():
            out[picks == pick] = self.experts[pick](x[picks == pick])
        return out * shares[..., None]


def test_no_expert_is_singled_out_by_where_a_few_tokens_went(monkeypatch, tmp_path):
    model = llama_with(Routed, monkeypatch, tmp_path / "m")
    train(model, tmp_path / "run", target_modules=["up_proj"])
    assert len(adapted(tmp_path / "run")) == 2 * 40 * 2
    full = train(model, tmp_path / "full", method="full", lr=1e-3)
    assert chosen(full, "trained weights") == f"{tiny.model().num_parameters():,}"


def test_a_grouped_layer_takes_no_adapter(monkeypatch):
    class Grouped(nn.Linear):
        def forward(self, x):
            return torch.einsum("...gi,goi->...go", x, self.weight.unflatten(0, (2, -1)))

    class InGroups(MLP):
        def __init__(self, config):
            super().__init__(config)
            self.grouped = Grouped(config.hidden_size // 2, config.hidden_size)

        def forward(self, x):
            return self.grouped(super().forward(x).unflatten(-1, (2, -1))).flatten(-2)

    monkeypatch.setattr(modeling_llama, "LlamaMLP", InGroups)
    linears = survey(tiny.model(), 50).linears
    assert (len(linears), any("grouped" in name for name in linears)) == (14, False)


@pytest.fixture
def misnaming(monkeypatch):
    """peft's loader, where it takes a layer's name for an old checkpoint's and changes it."""
    load = adapters.set_peft_model_state_dict

    def renamed(model, state):
        return load(model, {key.replace("up_proj", "up"): x for key, x in state.items()})

    monkeypatch.setattr(adapters, "set_peft_model_state_dict", renamed)


def test_an_adapter_that_would_not_load_again_is_not_trained(misnaming, tmp_path):
    model = tiny.save(tmp_path / "m")
    assert chosen(train(model, tmp_path / "run"), "left out") == "2 layers"
    assert {name.split(".")[-3] for name in adapted(tmp_path / "run")} == {
        f"{kind}_proj" for kind in ("q", "k", "v", "o", "gate", "down")
    }


def test_an_earlier_adapter_that_loads_in_part_is_refused(misnaming, tmp_path):
    earlier = get_peft_model(tiny.model(), LoraConfig(target_modules=["q_proj", "up_proj"]))
    earlier.save_pretrained(tmp_path / "earlier")
    with pytest.raises(UsageError, match=r"loads nothing into 2 layers.*up_proj"):
        check(tiny.save(tmp_path / "m"), adapter=str(tmp_path / "earlier"))


def with_config(folder, family, **shape):
    AutoModel.from_config(AutoConfig.for_model(family, **shape)).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def test_a_context_of_minus_one_is_no_limit(tmp_path):
    report = check(with_config(tmp_path, "xlnet", **XLNET), TEXTS, task="classify")
    assert chosen(report, "engine") == "plain"


@pytest.mark.parametrize("family", ["canine", "ibert"])
def test_a_model_without_a_table_of_tokens_is_refused(tmp_path, family):
    with pytest.raises(UsageError, match="table of token embeddings"):
        check(with_config(tmp_path, family, **tiny.SHAPE), TEXTS, task="classify")


def test_peft_loads_a_shared_experts_adapter_and_adds_none_to_the_others(tmp_path):
    model = tiny.save(tmp_path / "m", "qwen2_moe", **tiny.SHARED_EXPERT)
    train(model, tmp_path / "first")
    train(model, tmp_path / "second", adapter=str(tmp_path / "first"))
    for run in (tmp_path / "first", tmp_path / "second"):
        loaded = PeftModel.from_pretrained(
            tiny.model("qwen2_moe", **tiny.SHARED_EXPERT), run / "model"
        )
        assert sum("lora_" in name for name, _ in loaded.named_parameters()) == len(adapted(run))


def test_layers_with_heads_of_different_sizes_give_answers(tmp_path):
    shape = {"head_dim": 8, "global_head_dim": 16, "hidden_size_per_layer_input": 0}
    train(tiny.save(tmp_path / "m", "gemma4_text", **tiny.WINDOWED, **shape), tmp_path / "run")
    tuned = truetune.load(tmp_path / "run", observer=Observer())
    assert len(tuned.predict(SUMS[:3], max_new_tokens=3)) == 3
    assert tuned._predictor._found.cached == 2 * 2 * (8 + 16)


def test_a_weight_that_the_model_reads_itself_is_not_quantised(tmp_path):
    run = train(tiny.save(tmp_path / "m", "mamba"), tmp_path / "run", quantize="4bit", steps=2)
    assert not [finding for finding in run.findings if finding.severity == "error"]


def test_a_model_that_cannot_run_quantised_says_so(monkeypatch, tmp_path):
    class Reading(MLP):
        def forward(self, x):
            return self.up_proj(x) @ self.down_proj.weight.T

    with pytest.raises(UsageError, match=r"fails on a few tokens.*--quantize none"):
        check(llama_with(Reading, monkeypatch, tmp_path), quantize="4bit")


def test_token_rows_never_bypass_what_the_embeddings_compute(monkeypatch, tmp_path):
    class Normed(nn.Embedding):
        def forward(self, ids):
            return nn.functional.normalize(super().forward(ids), dim=-1)

    def built(self, config, build=modeling_llama.LlamaModel.__init__):
        build(self, config)
        self.embed_tokens.__class__ = Normed

    model = tiny.model()
    model.get_input_embeddings().weight.data[1] = 0
    model.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    monkeypatch.setattr(modeling_llama.LlamaModel, "__init__", built)
    with pytest.raises(UsageError, match="changing what its embeddings compute"):
        check(tmp_path)


def test_the_lean_optimiser_leaves_float32_weights_unrounded():
    parameter = nn.Parameter(torch.linspace(1, 2, 4096))
    settings = {"weight_decay": 0, "max_grad_norm": 0, "scales_loss": False}
    optimizer, before = LeanOptimizer({"router": parameter}, **settings), parameter.detach().clone()
    parameter.grad.fill_(1)
    optimizer.step(1e-4, torch.zeros(()))
    assert (parameter.detach() - before).numpy() == pytest.approx(-1e-4, rel=0.01)
    assert optimizer.asked({}, 1e-4)["router"] == pytest.approx(-1e-4, rel=0.01)


def test_dora_on_8_bits_is_refused_on_a_cpu(llama):
    with pytest.raises(UsageError, match="DoRA cannot read"):
        check(llama, quantize="8bit", dora=True, device="cpu")


@pytest.mark.parametrize(
    ("family", "reads"), [("xlnet", True), ("fnet", True), ("bert", False), ("longformer", False)]
)
def test_no_class_depends_on_how_its_row_was_padded(tmp_path, family, reads):
    shape = XLNET if family == "xlnet" else tiny.SHAPE | {"attention_window": 8}
    objective = ClassLabel(["a", "b"], pad_token_id=2)
    checkpoint = Checkpoint(with_config(tmp_path, family, **shape), objective)
    model = checkpoint.load(CPU.device, CPU.dtype)[0]
    found = survey(model, 50, objective)
    assert found.reads_padding == reads
    path = PlainPath(model.eval(), found, CPU)
    rows = [row([*range(5, 5 + n), 1], "." * n + "T") for n in (9, 12, 9, 20)]
    alone = [path.losses([each], None).in_row_order()[0] for each in rows]
    assert path.losses(rows, None).in_row_order() == pytest.approx(alone, abs=1e-5)
    assert path.passes(rows) == (3 if reads else 1)
