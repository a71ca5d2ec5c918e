"""Varied runs with nothing wrong. A false alarm is as bad as a miss."""

import copy
from functools import partial

import peft
import pytest
import torch
import transformers
from torch.nn import functional as F
from torch.optim import lr_scheduler

import doctor_kit as kit
import tiny
from doctor_kit import alarms, collate, loop, rows, watched

WARMED = {"num_warmup_steps": 3, "num_training_steps": 12}


def own(reduce):
    return lambda model, batch: reduce(*kit.logits_and_labels(model, batch))


def focal(logits, labels):
    each = F.cross_entropy(logits, labels, reduction="none")[labels != -100]
    return ((1 - (-each).exp()) ** 2 * each).mean()


def from_embeddings(model, batch):
    embeddings = model.get_input_embeddings()(batch.pop("input_ids"))
    return model(inputs_embeds=embeddings, **batch).loss


def frozen_below():
    model = tiny.model()
    model.model.embed_tokens.requires_grad_(False)
    model.model.layers[0].requires_grad_(False)
    return model


def checkpointed(reentrant):
    model = kit.lora()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    return model


def clip_by_value(model, optimizer, loss):
    optimizer.zero_grad(set_to_none=False)
    loss.backward()
    torch.nn.utils.clip_grad_value_(model.parameters(), 1e-3)
    optimizer.step()


def windows():
    text = [token for row in rows(128) for token in row["input_ids"]]
    return [{"input_ids": (ids := text[n : n + 32]), "labels": ids} for n in range(0, 2048, 32)]


def distilled():
    teacher = tiny.model("qwen2").requires_grad_(False)

    def loss(model, batch):
        del batch["labels"]
        taught = teacher(**batch).logits.log_softmax(-1)
        learnt = model(**batch).logits.log_softmax(-1)
        return F.kl_div(learnt, taught, reduction="batchmean", log_target=True)

    loop(loss=loss)


def accumulated_by_hand():
    model, data = tiny.model(), rows()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    model(**collate(data[:2])).loss.backward()  # a trial, to see that it runs
    optimizer.zero_grad()
    for start in range(0, 36, 6):
        batches = [collate(data[n : n + 2]) for n in range(start, start + 6, 2)]
        for batch in batches:
            model(**batch, num_items_in_batch=1).loss.backward()
        for weight in model.parameters():
            weight.grad /= sum((batch["labels"] != -100).sum() for batch in batches)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()


def accelerated(precision):
    from accelerate import Accelerator

    accelerator = Accelerator(mixed_precision=precision, gradient_accumulation_steps=2, cpu=True)
    model = tiny.model()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    loader = torch.utils.data.DataLoader(windows()[:28], 4, shuffle=True, collate_fn=collate)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for batch in (batch for _ in range(2) for batch in loader):
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()


def two_optimisers():
    model = tiny.model()
    hidden = [p for p in model.model.layers.parameters() if p.ndim == 2]
    rest = [p for p in model.parameters() if all(p is not each for each in hidden)]
    muon = torch.optim.Muon(hidden, 1e-3)

    def update(model, optimizer, loss):
        loss.backward()
        muon.step()
        optimizer.step()
        model.zero_grad()

    loop(model, optimizer=torch.optim.AdamW(rest), update=update)


def master_weights():
    model = tiny.model().bfloat16()
    masters = [weight.detach().float().requires_grad_() for weight in model.parameters()]

    def update(model, optimizer, loss):
        loss.backward()
        for master, weight in zip(masters, model.parameters(), strict=True):
            master.grad = weight.grad.float()
        optimizer.step()
        for master, weight in zip(masters, model.parameters(), strict=True):
            weight.data.copy_(master)
        model.zero_grad()

    loop(model, optimizer=torch.optim.AdamW(masters, 1e-4), update=update)


def evaluating_and_generating():
    def after(model, step):
        model.eval()
        with torch.no_grad():
            model(**collate(rows(8, seed=1)))
        model.generate(torch.tensor([rows(1)[0]["input_ids"][:5]]), max_new_tokens=2)
        copy.deepcopy(model)(**collate(rows(2)))
        model.train()

    loop(after=after, steps=4)


class HomeMade(torch.nn.Module):
    def __init__(self, causal=True):
        super().__init__()
        self.tokens, self.causal = torch.nn.Embedding(tiny.VOCAB, 16), causal
        self.block = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.head = torch.nn.Linear(16, tiny.VOCAB)

    def forward(self, tokens, targets):
        mask = torch.nn.Transformer.generate_square_subsequent_mask(tokens.shape[1])
        logits = self.head(self.block(self.tokens(tokens), mask if self.causal else None))
        return logits, F.cross_entropy(logits.mT, targets)


def home_made(causal=True):
    def loss(model, batch):
        return model(batch["input_ids"][:, :-1], batch["input_ids"][:, 1:])[1]

    loop(HomeMade(causal), windows(), loss=loss)


def masked_language_model():
    config = transformers.BertConfig(**tiny.SHAPE)

    def collator(some):
        batch = collate(some)
        hidden = (torch.rand(batch["input_ids"].shape) < 0.3) & batch["attention_mask"].bool()
        labels = batch["input_ids"].masked_fill(~hidden, -100)
        return batch | {"input_ids": batch["input_ids"].masked_fill(hidden, 0), "labels": labels}

    loop(transformers.BertForMaskedLM(config), collator=collator)


def sharpness_aware(model, batch):
    model(**batch).loss.backward()
    nudges = [0.01 * weight.grad for weight in model.parameters()]
    for sign in (1, -1):
        for weight, nudge in zip(model.parameters(), nudges, strict=True):
            weight.data += sign * nudge
        if sign == 1:
            model.zero_grad()
            model(**batch).loss.backward()


def lightly_on_prompts(model, batch):
    logits = model(**batch).logits[:, :-1].mT
    each = F.cross_entropy(logits, batch["input_ids"][:, 1:], reduction="none")
    weights = (0.9 * (batch["labels"] != -100) + 0.1 * batch["attention_mask"])[:, 1:]
    return (each * weights).sum() / weights.sum()


def hardest_tokens(model, batch):
    logits = model(**batch).logits[:, :-1].mT
    each = F.cross_entropy(logits, batch["labels"][:, 1:], reduction="none")
    return each.flatten().topk(12).values.mean()


def policy_gradient(logits, labels):
    each = F.cross_entropy(logits, labels, reduction="none").view(4, -1).sum(1)
    return each @ torch.randn(4)


def sigmoid_per_token(logits, labels):
    targets = F.one_hot(labels[labels >= 0], tiny.VOCAB).float()
    return F.binary_cross_entropy_with_logits(logits[labels >= 0], targets)


def sparsely(model, optimizer, loss):
    slopes = torch.autograd.grad(loss, list(model.parameters()))
    for weight, slope in zip(model.parameters(), slopes, strict=True):
        weight.grad = slope * (weight.abs() > 0.1)
    optimizer.step()


def compiled_update():
    model = torch.nn.Sequential(torch.nn.Embedding(tiny.VOCAB, 8), torch.nn.Tanh())
    model.append(torch.nn.Linear(8, tiny.VOCAB))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    step = torch.compile(lambda: optimizer.step(), backend="eager")
    for row in windows()[:6]:
        ids = torch.tensor([row["input_ids"]])
        F.cross_entropy(model(ids[:, :-1]).mT, ids[:, 1:]).backward()
        step()
        optimizer.zero_grad()


def line_search():
    model = tiny.model()
    optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=2)

    def closure(batch):
        optimizer.zero_grad()
        (loss := model(**batch).loss).backward()
        return loss

    for seed in range(5):
        optimizer.step(partial(closure, collate(rows(4, seed))))


def texts_that_are_answers():
    records = [{"output": f"{p} is {a}"} for p, a in kit.pairs()]
    data = [kit.row("", record["output"]) for record in records]
    loop(data=data)


def weighted_classes(model, batch):
    labels = batch.pop("labels")
    return F.cross_entropy(model(**batch).logits, labels, torch.tensor([1.0, 3.0]))


def preferences(folder):
    datasets, trl = map(pytest.importorskip, ("datasets", "trl"))
    records = [{"prompt": f"{p}=", "chosen": a, "rejected": "no"} for p, a in kit.pairs(32)]
    trl.DPOTrainer(
        model=tiny.model(),
        ref_model=tiny.model(),
        args=kit.arguments(folder, trl.DPOConfig),
        train_dataset=datasets.Dataset.from_list(records),
        processing_class=tiny.tokenizer(),
    ).train()


def saved_as_it_goes(folder, model):
    job = kit.trainer(
        folder,
        model,
        held_out=rows(8, seed=1),
        eval_strategy="steps",
        save_strategy="steps",
        eval_steps=3,
        save_steps=3,
        load_best_model_at_end=True,
    )
    job.train()
    job.save_model(folder / "last")


def resumed(folder):
    kit.trainer(folder, save_strategy="steps", save_steps=3).train()
    kit.trainer(folder).train(resume_from_checkpoint=str(folder / "checkpoint-3"))


def with_scaler():
    scaler = torch.amp.GradScaler("cpu")

    def update(model, optimizer, loss):
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    loop(autocast=torch.float16, update=update, steps=12)


def completions():
    return [{"prompt": f"{p}=", "completion": a} for p, a in kit.pairs(32)]


LOOPS = {
    **{f"seed {n}": partial(loop, seed=n, steps=24, size=n, lr=n * 1e-3) for n in (1, 2, 5)},
    **{
        family: lambda family=family: loop(tiny.model(family), steps=5)
        for family in ("gemma2", "qwen3_moe", "gpt_oss", "lfm2")
    },
    "dropout": lambda: loop(tiny.model("gpt2", attn_pdrop=0.1, resid_pdrop=0.1)),
    "router loss": lambda: loop(tiny.model("qwen3_moe", output_router_logits=True)),
    "left padding": partial(loop, collator=partial(collate, side="left")),
    "windows of text": lambda: loop(data=windows()),
    "many epochs": lambda: loop(data=rows(8), steps=60, lr=1e-2),
    "file order": partial(loop, shuffle=False, steps=16),
    "cosine": partial(
        loop, steps=12, schedule=partial(transformers.get_cosine_schedule_with_warmup, **WARMED)
    ),
    "one cycle": partial(
        loop, steps=12, schedule=partial(lr_scheduler.OneCycleLR, max_lr=3e-3, total_steps=12)
    ),
    "restarts": partial(
        loop, steps=14, schedule=partial(lr_scheduler.CosineAnnealingWarmRestarts, T_0=5)
    ),
    "decay in steps": partial(loop, steps=12, schedule=partial(lr_scheduler.StepLR, step_size=4)),
    "sgd": partial(loop, lr=0.1, optimizer=partial(torch.optim.SGD, momentum=0.9, nesterov=True)),
    "adafactor": partial(loop, optimizer=torch.optim.Adafactor),
    "amsgrad": partial(loop, optimizer=partial(torch.optim.Adam, amsgrad=True, weight_decay=0.1)),
    "two optimisers": two_optimisers,
    "master weights": master_weights,
    "clipped by value": partial(loop, update=clip_by_value),
    "bf16 autocast": partial(loop, autocast=torch.bfloat16),
    "bf16 weights at a high rate": lambda: loop(tiny.model().bfloat16(), lr=3e-3),
    "fp16 with a scaler": with_scaler,
    "lora on an fp16 base": lambda: loop(kit.lora(tiny.model().half())),
    "lora at a low rate": lambda: loop(kit.lora(lora_dropout=0.1), lr=2e-4, steps=24),
    "dora": lambda: loop(kit.lora(use_dora=True)),
    "soft prompt": lambda: loop(
        peft.get_peft_model(
            tiny.model(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        )
    ),
    "frozen layers": lambda: loop(frozen_below()),
    "checkpointing": lambda: loop(checkpointed(False)),
    "reentrant checkpointing": lambda: loop(checkpointed(True)),
    "own cross-entropy": partial(loop, loss=own(F.cross_entropy)),
    "label smoothing": partial(loop, loss=own(partial(F.cross_entropy, label_smoothing=0.1))),
    "focal loss": partial(loop, loss=own(focal)),
    "distillation": distilled,
    "embeddings": partial(loop, loss=from_embeddings),
    "accumulation": accumulated_by_hand,
    "accelerate": partial(accelerated, "no"),
    "accelerate in bf16": partial(accelerated, "bf16"),
    "evaluation and generation": evaluating_and_generating,
    "home-made model": home_made,
    "masked language model": masked_language_model,
    "sequence to sequence": lambda: loop(kit.encoder_decoder(), kit.translations()),
    "sharpness-aware": partial(
        loop, loss=sharpness_aware, update=lambda m, o, loss: (o.step(), o.zero_grad())
    ),
    "a lesser weight on prompts": partial(loop, loss=lightly_on_prompts),
    "hardest tokens": partial(loop, loss=hardest_tokens),
    "policy gradient": partial(loop, loss=own(policy_gradient)),
    "a sigmoid for each token": partial(loop, loss=own(sigmoid_per_token)),
    "z-loss": partial(
        loop, loss=own(lambda x, y: F.cross_entropy(x, y) + 0.01 * x.logsumexp(-1).square().mean())
    ),
    "replay": partial(loop, loss=lambda m, b: m(**b).loss + m(**collate(rows(4, 1))).loss / 2),
    "likelihood maximised": partial(
        loop, loss=lambda m, b: -m(**b).loss, optimizer=partial(torch.optim.AdamW, maximize=True)
    ),
    "gradients set by hand": partial(loop, update=sparsely),
    "a compiled update": compiled_update,
    "line search": line_search,
    "masked reasoning": lambda: loop(data=kit.chat_rows("<think>{}</think>")),
    "a prefill": lambda: loop(data=kit.chat_rows("Sure, it is ")),
    "prompts of one width": lambda: loop(
        data=[kit.row(f"Spell: {n}", " ".join(str(n))) for n in range(100, 999, 13)]
    ),
    "windows with context": lambda: loop(
        data=[r | {"labels": [-100] * 16 + r["labels"][16:]} for r in windows()]
    ),
    "texts that are answers": texts_that_are_answers,
    "classifier": lambda: loop(kit.classifier(), kit.classed(), steps=24),
    "bidirectional classifier": lambda: loop(kit.classifier("bert"), kit.classed(), steps=12),
    "weighted classes": lambda: loop(kit.classifier(), kit.classed(), loss=weighted_classes),
    "regression": lambda: loop(
        kit.classifier(num_labels=1), [r | {"labels": 1.5 * r["labels"]} for r in kit.classed()]
    ),
}
TRAINERS = {
    "accumulation": lambda f: kit.trainer(f, data=rows(28), gradient_accumulation_steps=3).train(),
    "bf16 and warm-up": lambda f: kit.trainer(f, kit.lora(), bf16=True, warmup_steps=3).train(),
    "label smoothing": lambda f: kit.trainer(f, label_smoothing_factor=0.1).train(),
    "noisy embeddings": lambda f: kit.trainer(f, neftune_noise_alpha=5.0).train(),
    "saves in full": lambda f: saved_as_it_goes(f, tiny.model(tie_word_embeddings=True)),
    "saves an adapter": lambda f: saved_as_it_goes(f, kit.lora()),
    "resumes": resumed,
    "sft on chats": lambda f: kit.sft(f, kit.chats(), gradient_accumulation_steps=2).train(),
    "sft with lora": lambda f: kit.sft(
        f, completions(), adapter=peft.LoraConfig(task_type="CAUSAL_LM"), bf16=True
    ).train(),
    "sft packed": lambda f: kit.sft(
        f, completions(), packing=True, max_length=64, gradient_checkpointing=True
    ).train(),
    "sft wrapped": lambda f: kit.sft(
        f, kit.chats(), packing=True, packing_strategy="wrapped", max_length=32
    ).train(),
    "dpo": preferences,
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_healthy_loop_raises_no_alarm(name):
    run = watched(LOOPS[name])
    assert not alarms(run), run.findings
    assert len(run.metrics) >= 4


@pytest.mark.parametrize("name", TRAINERS)
def test_a_healthy_trainer_raises_no_alarm(name, tmp_path):
    run = watched(TRAINERS[name], tmp_path)
    assert not alarms(run), run.findings
    assert len(run.metrics) >= 6


def test_a_home_made_model_is_examined_like_any_other():
    assert alarms(watched(home_made, causal=False)) == ["attention-leak"]


def test_what_could_not_be_checked_is_said():
    notes = [finding.message for finding in watched(distilled).findings]
    assert any("loss's value was not checked" in note for note in notes)


def test_an_update_written_by_hand_is_not_taken_for_none():
    def update(model, optimizer, loss):
        loss.backward()
        for weight in model.parameters():
            weight.data, weight.grad = weight.data - 0.1 * weight.grad, None

    run = watched(loop, update=update)
    assert not alarms(run)
    assert "no optimiser of PyTorch's" in run.findings[0].message
