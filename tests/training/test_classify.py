"""Classifiers, from the loss of a step to the stock libraries' predictions."""

import pytest
import torch
from peft import PeftConfig, PeftModel
from safetensors.torch import load_file
from transformers import (
    AutoConfig,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BitsAndBytesConfig,
    pipeline,
)

import engine_kit
import tiny
from training_kit import check, chosen, codes, train
from truetune.data.prepare import prepare
from truetune.engine import adapters, loading, trainable
from truetune.engine.objectives import ClassLabel
from truetune.engine.perturbation import perturbed
from truetune.engine.plain import PlainPath
from truetune.engine.survey import survey
from truetune.findings import UsageError
from truetune.options import Options

ENCODERS = ("bert", "distilbert", "roberta")
MOODS = {"glad": "aaaaaa", "sad": "zzzzzz", "calm": "mmmmmm"}
ROWS = [
    {"text": f"{n} {word[: 3 + n % 4]}", "label": label}
    for label, word in MOODS.items()
    for n in range(8)
]


def saved(folder, family):
    return (tiny.save_encoder if family in ENCODERS else tiny.save)(folder / family, family)


def stock_model(folder, **loading):
    """The lines that docs/classification.md gives."""
    config = AutoConfig.from_pretrained(folder)
    if not (folder / "adapter_config.json").exists():
        return AutoModelForSequenceClassification.from_pretrained(folder)
    base = PeftConfig.from_pretrained(folder).base_model_name_or_path
    model = AutoModelForSequenceClassification.from_pretrained(base, config=config, **loading)
    return PeftModel.from_pretrained(model, folder)


@pytest.mark.parametrize(
    ("family", "method"),
    [
        *((family, "lora") for family in ("llama", "gpt2", "gemma2", *ENCODERS)),
        *((family, "full") for family in ("qwen3", "bert")),
    ],
)
def test_a_step_is_the_stock_models_row_by_row(tmp_path, family, method):
    folder = saved(tmp_path, family)
    data = [*ROWS[::3], {"text": "a<|im_end|>b", "label": "sad"}, ROWS[0] | {"label": "calm"}]
    ready = prepare(folder, data, Options(system="Name the mood."))
    rows = ready.train.take(range(len(data)))
    objective = ClassLabel(ready.labels, ready.tokenizer.pad_token_id)
    model, new = loading.Checkpoint(folder, objective).load(torch.device("cpu"), torch.float32)
    found = survey(model, 64, objective)
    if method == "lora":
        model = loading.unwrapped(adapters.add_adapter(model, found, Options(), (), new)[0])
    model.set_attn_implementation("eager")  # the others may leave a soft cap out
    model.eval()  # an encoder has dropout
    with perturbed(model):
        losses = []
        for row, index in zip(data, ready.train.classes.tolist(), strict=True):
            inputs = ready.tokenizer(f"Name the mood.\n\n{row['text']}", return_tensors="pt")
            loss = model(**inputs, labels=torch.tensor([index])).loss
            (loss / len(data)).backward()
            losses.append(loss.item())
        true = sum(losses) / len(data), engine_kit.gradients(model)
        if family in ENCODERS:
            path = PlainPath(model, found, engine_kit.CPU)
        else:
            path = engine_kit.fast_path(model, found, fold=method == "lora")
        engine_kit.assert_same_step(engine_kit.path_step(path, rows), true)
        each = path.losses(rows, None)
    assert each.values[each.owners.argsort()].tolist() == pytest.approx(losses, abs=1e-5)
    assert any(name.startswith(found.head) for name in trainable.trained(model))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"method": "full", "lr": 3e-3}),
        ("llama", {"quantize": "4bit"}),
        ("bert", {}),
        ("bert", {"quantize": "4bit"}),
        ("distilbert", {}),
        ("roberta", {}),
        ("roberta", {"method": "full", "lr": 3e-3}),
    ],
    ids=str,
)
def test_the_stock_libraries_predict_what_was_learnt(tmp_path, family, options):
    loading = {}
    if "quantize" in options:
        pytest.importorskip("bitsandbytes")
        loading["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            llm_int8_skip_modules=["score", "classifier", "bert.pooler"],
        )
    held = [row | {"text": "9" + row["text"]} for row in ROWS[::2]]
    options = {"steps": 25, "batch_size": 12, "eval": held} | options
    run = train(saved(tmp_path, family), tmp_path / "run", ROWS, **options)
    assert chosen(run, "engine") == ("plain" if family in ENCODERS else "fast")
    assert codes(run) == []
    added = 2 * (family in ENCODERS)
    assert sum(m.tokens for m in run.metrics[:2]) == sum(len(r["text"]) + added for r in ROWS)

    model, tokenizer = (
        stock_model(run.model_dir, **loading),
        AutoTokenizer.from_pretrained(run.model_dir),
    )
    inputs = tokenizer([row["text"] for row in held], padding=True, return_tensors="pt")
    labels = torch.tensor([model.config.label2id[row["label"]] for row in held])
    for module in model.modules():  # or some CPUs would compute 4-bit layers in bf16
        vars(module).update(support_avx512bf16_for_cpu=False)
    outputs = model(**inputs, labels=labels)
    assert outputs.logits.argmax(1).tolist() == labels.tolist()
    if options.get("method") == "full":
        classify = pipeline("text-classification", str(run.model_dir), truncation=True)
        assert classify(held[-1]["text"])[0]["label"] == "calm"
    assert outputs.loss.item() == pytest.approx(run.eval_losses[25], abs=1e-5)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_head_is_trained_and_saved_in_float32(llama, tmp_path, precision):
    run = train(llama, tmp_path / "run", ROWS, precision=precision)
    tensors = load_file(run.model_dir / "adapter_model.safetensors")
    head = tensors["base_model.model.score.weight"]
    assert (head.dtype, head.shape) == (torch.float32, (3, 32))
    assert not torch.equal(head, head.half().float())


def test_training_on_keeps_the_head_and_its_classes(llama, tmp_path):
    first = train(llama, tmp_path / "first", ROWS, steps=15)
    second = train(llama, tmp_path / "second", ROWS[:16], adapter=first.folder, steps=1)
    assert AutoConfig.from_pretrained(second.model_dir).id2label == {0: "calm", 1: "glad", 2: "sad"}
    assert second.metrics[0].loss < first.metrics[0].loss / 4


@pytest.mark.parametrize(("family", "way_on"), [("lfm2", "--task chat"), ("bart", "one of them")])
def test_a_model_with_no_head_for_classes_is_refused(tmp_path, family, way_on):
    AutoConfig.for_model(family, **tiny.SHAPE).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    with pytest.raises(UsageError, match=way_on):
        check(tmp_path, ROWS)


def test_a_language_models_adapter_cannot_leave_the_head_untrained(llama, tmp_path):
    chat = train(llama, tmp_path / "chat", ROWS, task="chat", steps=1)
    with pytest.raises(UsageError, match="only one of the two jobs is a classifier"):
        check(llama, ROWS, adapter=chat.folder)
