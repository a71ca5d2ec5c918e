"""Each fault is caused for real. Its code must come first and alone, and its twin must be clean."""

from functools import partial

import pytest
import torch
import transformers
from torch.nn import functional as F

import doctor_kit as kit
import tiny
from doctor_kit import END, alarms, collate, loop, rows, watched

FAULTS = {}


def fault(code, *also, crashes=False, confirmed=None):
    """The job takes `broken`, and a folder. `also` are further faults that it truly has."""

    def register(job):
        FAULTS[job.__name__] = job, [code, *also], crashes, confirmed
        return job

    return register


def changing(**changes):
    """A collator whose batches have some fields made anew."""

    def collator(some):
        batch = collate(some)
        batch |= {name: change(batch) for name, change in changes.items()}
        return {name: value for name, value in batch.items() if value is not None}

    return collator


@fault("no-targets")
def labels_all_masked(broken, folder):
    masked = changing(labels=lambda batch: torch.full_like(batch["labels"], -100))
    loop(collator=masked if broken else collate)


@fault("answer-truncated")
def prompts_fill_the_limit(broken, folder):
    limit = 16 if broken else 128
    loop(data=[{name: values[:limit] for name, values in row.items()} for row in rows()])


@fault("answer-truncated")
def sft_cuts_chats(broken, folder):
    kit.sft(folder, kit.chats(), max_length=32 if broken else 128).train()


@fault("stop-token-untrained")
def no_end_token(broken, folder):
    loop(data=rows(end=() if broken else (END,)))


@fault("stop-token-untrained")
def end_token_masked_as_padding(broken, folder):
    if broken:
        collator = transformers.DataCollatorForLanguageModeling(kit.tokenizer(), mlm=False)
        data = [{"input_ids": row["input_ids"]} for row in rows()]
    else:
        collator, data = transformers.DataCollatorForSeq2Seq(kit.tokenizer()), rows()
    kit.trainer(folder, data=data, collator=collator).train()


@fault("start-token-doubled")
def template_and_tokenizer_both_start(broken, folder):
    words = tiny.tokenizer()
    words.bos_token = "<|endoftext|>"
    start = words.bos_token * (1 + broken)
    job = kit.trainer(folder, data=[kit.row(start + p, a) for p, a in kit.pairs()])
    job.processing_class = words
    job.train()


@fault("labels-misaligned")
def labels_shifted_twice(broken, folder):
    shifted = changing(labels=lambda batch: F.pad(batch["labels"][:, 1:], (0, 1), value=-100))
    loop(collator=shifted if broken else collate)


@fault("labels-misaligned")
def own_loss_never_shifts(broken, folder):
    def loss(model, batch):
        logits = model(batch["input_ids"], batch["attention_mask"]).logits
        if broken:
            return F.cross_entropy(logits.mT, batch["labels"])
        return F.cross_entropy(logits[:, :-1].mT, batch["labels"][:, 1:])

    loop(loss=loss)


@fault("labels-missing", crashes=True)
def trainer_gets_no_labels(broken, folder):
    kit.trainer(folder, collator=changing(labels=lambda b: None) if broken else collate).train()


@fault("labels-missing")
def evaluation_gets_no_labels(broken, folder):
    held_out = [{"input_ids": r["input_ids"]} if broken else r for r in rows(8, seed=1)]
    kit.trainer(folder, held_out=held_out, eval_strategy="steps", eval_steps=3).train()


@fault("labels-shape", crashes=True)
def classes_counted_from_one(broken, folder):
    data = [row | {"labels": row["labels"] + broken} for row in kit.classed()]
    loop(kit.classifier(), data)


@fault("loss-on-padding")
def labels_copied_with_padding(broken, folder):
    def labels(batch):
        return batch["input_ids"].masked_fill((batch["attention_mask"] == 0) & (not broken), -100)

    loop(collator=changing(labels=labels))


@fault("loss-on-prompt")
def collator_overrides_completion_only(broken, folder):
    records = [{"prompt": f"{p}=", "completion": a} for p, a in kit.pairs()]
    job = kit.sft(folder, records, completion_only_loss=True)
    if broken:
        job.data_collator = changing(
            labels=lambda b: b["input_ids"].masked_fill(b["attention_mask"] == 0, -100)
        )
    job.train()


@fault("answer-boundary")
def prompt_ends_in_a_space(broken, folder):
    words = tiny.tokenizer()
    words.add_tokens([f" {word}" for word in kit.WORDS])
    prompt, answer = ("{}: ", "{}") if broken else ("{}:", " {}")
    records = [{"prompt": prompt.format(p), "completion": answer.format(a)} for p, a in kit.pairs()]
    kit.sft(folder, records, words=words).train()


@fault("content-dropped")
def template_ignores_reasoning(broken, folder):
    shown = "{{ m.reasoning_content or '' }}{{ m.content }}"
    words = tiny.tokenizer(tiny.CHATML if broken else tiny.CHATML.replace("{{ m.content }}", shown))
    kit.sft(folder, kit.chats(reasoning_content="Turn them round."), words=words).train()


@fault("content-dropped")
def own_formatting_leaves_tool_calls_out(broken, folder):
    records = kit.chats(tool_calls=[{"function": {"name": "turn_round"}}])
    turns = [[message["content"] for message in record["messages"]] for record in records]
    loop(data=[kit.row(f"{p}=", a if broken else f"turn_round({a})") for p, a in turns])


@fault("attention-leak", confirmed=True)
def packed_rows_with_the_cache_on(broken, folder):
    flatten = transformers.DataCollatorWithFlattening()
    loop(collator=flatten, loss=lambda model, batch: model(**batch, use_cache=broken).loss)


@fault("attention-leak", confirmed=True)
def mask_is_not_causal(broken, folder):
    def mask(batch):
        length = batch["input_ids"].shape[1]
        allowed = batch["attention_mask"].bool()[:, None, None].expand(-1, 1, length, -1)
        return allowed if broken else allowed.tril()

    loop(collator=changing(attention_mask=mask))


@fault("attention-leak", confirmed=True)
def left_padding_without_a_mask(broken, folder):
    def loss(model, batch):
        return model(**batch | ({"attention_mask": None} if broken else {})).loss

    loop(collator=partial(collate, side="left"), loss=loss)


@fault("data-not-shuffled")
def sources_one_after_another(broken, folder):
    sums = [kit.row(f"{n}+{n}+{n}=", str(3 * n)) for n in range(100, 148)]
    loop(data=rows(48) + sums, steps=24, lr=1e-2, shuffle=not broken)


@fault("duplicate-rows")
def one_row_fills_the_data(broken, folder):
    loop(data=rows(1) * 60 + rows(4, seed=1) if broken else rows())


@fault("duplicate-rows")
def iterator_remade_at_each_step(broken, folder):
    first = collate(rows(4))
    loop(collator=(lambda some: first) if broken else collate)


@fault("eval-overlaps-train")
def evaluation_rows_are_trained_on(broken, folder):
    held_out = rows(16, seed=0 if broken else 1)
    kit.trainer(folder, held_out=held_out, eval_strategy="steps", eval_steps=3).train()


@fault("token-untrained", crashes=True)
def token_past_the_table(broken, folder):
    new = tiny.VOCAB - 1 + broken
    loop(data=[{name: [new, *values] for name, values in row.items()} for row in rows()])


@fault("token-untrained")
def new_token_is_frozen(broken, folder):
    model = tiny.model()
    model.resize_token_embeddings(tiny.VOCAB + 1)
    data = [{name: [tiny.VOCAB, *values] for name, values in row.items()} for row in rows()]
    loop(kit.lora(model, trainable_token_indices=None if broken else [tiny.VOCAB]), data)


@fault("pooling-position", confirmed=True)
def config_names_another_pad_token(broken, folder):
    loop(kit.classifier(pad_token_id=0 if broken else END), kit.classed())


@fault("half-precision-weights", confirmed=True)
def adam_on_fp16_weights(broken, folder):
    loop(tiny.model().half() if broken else tiny.model())


@fault("half-precision-weights", crashes=True)
def scaler_meets_fp16_weights(broken, folder):
    loop(tiny.model().half() if broken else None, autocast=torch.float16, update=scaled())


def scaled(unscale=True, **settings):
    scaler = torch.amp.GradScaler("cpu", **{"init_scale": 1024.0} | settings)

    def update(model, optimizer, loss):
        scaler.scale(loss).backward()
        if unscale:
            scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return update


@fault("activation-overflow", confirmed=True)
def large_activations_in_fp16(broken, folder):
    model = tiny.model()
    mlp = model.model.layers[1].mlp
    mlp.up_proj.weight.data *= 1e3
    mlp.gate_proj.weight.data *= 1e3
    if broken:
        loop(model, autocast=torch.float16, update=scaled())
    else:
        loop(model, autocast=torch.bfloat16)


@fault("updates-lost")
def small_steps_on_bf16_weights(broken, folder):
    model = tiny.model().bfloat16() if broken else tiny.model()
    kit.trainer(folder, model, learning_rate=1e-5, bf16=True).train()


@fault("steps-skipped")
def loss_scale_never_settles(broken, folder):
    update = scaled(init_scale=2.0**60) if broken else scaled()
    loop(steps=12, autocast=torch.float16, update=update)


@fault("precision-conflict")
def launcher_and_script_disagree(broken, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ACCELERATE_MIXED_PRECISION", "fp16" if broken else "bf16")
        kit.trainer(folder, bf16=True).train()


@fault("loss-mismatch")
def softmax_before_cross_entropy(broken, folder):
    def loss(model, batch):
        logits, labels = kit.logits_and_labels(model, batch)
        return F.cross_entropy(logits.softmax(-1) if broken else logits, labels)

    loop(loss=loss)


@fault("loss-mismatch")
def raw_logits_for_log_probabilities(broken, folder):
    def loss(model, batch):
        logits, labels = kit.logits_and_labels(model, batch)
        return F.nll_loss(logits if broken else logits.log_softmax(-1), labels)

    loop(loss=loss)


@fault("loss-mismatch")
def mean_over_padding_too(broken, folder):
    def loss(model, batch):
        logits, labels = kit.logits_and_labels(model, batch)
        each = F.cross_entropy(logits, labels, reduction="none")
        return each.mean() if broken else each.sum() / (labels != -100).sum()

    loop(loss=loss)


@fault("loss-mismatch")
def trainer_takes_a_mean_of_means(broken, folder):
    job = kit.trainer(folder, per_device_train_batch_size=1, gradient_accumulation_steps=4)
    job.model_accepts_loss_kwargs = not broken
    job.train()


@fault("loss-mismatch")
def classifier_ignores_the_count(broken, folder):
    model = kit.classifier("bert")
    job = kit.trainer(folder, model, kit.classed(), gradient_accumulation_steps=2, max_steps=24)
    job.model_accepts_loss_kwargs = broken
    job.train()


@fault("loss-mismatch")
def compute_loss_drops_the_count(broken, folder):
    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return model(**inputs, num_items_in_batch=None if broken else num_items_in_batch).loss

    kit.trainer(folder, kind=Own, gradient_accumulation_steps=2).train()


@fault("gradient-mismatch")
def gradient_never_cleared(broken, folder):
    def update(model, optimizer, loss):
        loss.backward()
        optimizer.step()

    loop(update=update if broken else kit.update)


@fault("gradient-mismatch")
def gradient_cleared_before_the_update(broken, folder):
    def update(model, optimizer, loss):
        loss.backward()
        optimizer.zero_grad()
        optimizer.step()

    loop(update=update if broken else kit.update)


@fault("gradient-mismatch")
def clipped_before_unscaling(broken, folder):
    loop(autocast=torch.float16, update=scaled(unscale=not broken))


@fault("no-gradient", crashes=True)
def adapter_loaded_for_inference(broken, folder):
    loop(kit.lora(inference_mode=broken))


@fault("no-gradient")
def reentrant_checkpoints_cut_the_adapter_off(broken, folder):
    model = kit.lora(modules_to_save=["lm_head"])
    model.gradient_checkpointing_enable({"use_reentrant": broken})
    model.disable_input_require_grads()
    loop(model)


@fault("weights-not-updated")
def optimiser_holds_another_copy(broken, folder):
    model = tiny.model()
    loop(model, optimizer=torch.optim.AdamW((tiny.model() if broken else model).parameters()))


@fault("weights-not-updated")
def optimiser_never_steps(broken, folder):
    loop(update=(lambda model, optimizer, loss: loss.backward()) if broken else kit.update)


@fault("optimizer-state-lost")
def optimiser_remade_at_each_step(broken, folder):
    def update(model, optimizer, loss):
        kit.update(model, torch.optim.AdamW(model.parameters()) if broken else optimizer, loss)

    loop(update=update)


@fault("gradient-mismatch")
def gradient_cleared_between_micro_batches(broken, folder):
    model, data = tiny.model(), rows()
    optimizer = torch.optim.AdamW(model.parameters())
    for start in range(0, 24, 4):
        batches = [collate(data[n : n + 2]) for n in (start, start + 2)]
        count = sum((batch["labels"] != -100).sum() for batch in batches)
        for index, batch in enumerate(batches):
            if broken or not index:
                optimizer.zero_grad()
            model(**batch, num_items_in_batch=count).loss.backward()
        optimizer.step()


@fault("loss-mismatch")
def likelihood_minimised(broken, folder):
    loop(loss=lambda model, batch: model(**batch).loss * (-1 if broken else 1))


@fault("learning-rate-too-high", confirmed=True)
def rate_a_thousand_times_too_high(broken, folder):
    kit.trainer(folder, learning_rate=1.0 if broken else 1e-3, max_steps=10).train()


@fault("learning-rate-too-high", confirmed=True)
def adapter_thrashes_on_a_plateau(broken, folder):
    loop(kit.lora(), lr=1.0 if broken else 1e-2, steps=24)


def linear(warm_up, steps):
    schedule = transformers.get_linear_schedule_with_warmup
    return partial(schedule, num_warmup_steps=warm_up, num_training_steps=steps)


@fault("schedule-wrong")
def schedule_counts_epochs(broken, folder):
    loop(steps=12, schedule=linear(1, 3 if broken else 12))


@fault("schedule-wrong")
def schedule_counts_micro_batches(broken, folder):
    loop(steps=8, schedule=linear(1, 32 if broken else 8))


@fault("schedule-wrong")
def warm_up_outlasts_the_run(broken, folder):
    kit.trainer(folder, warmup_steps=100 if broken else 2, max_steps=8).train()


@fault("saved-model-differs")
def trained_head_left_out_of_the_adapter(broken, folder):
    model = kit.lora(modules_to_save=None if broken else ["lm_head"])
    if broken:
        model.get_output_embeddings().requires_grad_(True)
    loop(model)[0].save_pretrained(folder)


@fault("saved-model-differs", confirmed=True)
def base_saved_with_the_adapter_inside(broken, folder):
    model, _ = loop(kit.lora(), lr=1e-2)
    (model.get_base_model() if broken else model.merge_and_unload()).save_pretrained(folder)


@fault("resume-incomplete")
def checkpoint_holds_only_weights(broken, folder):
    kit.trainer(folder, save_strategy="steps", save_steps=3, save_only_model=broken).train()
    kit.trainer(folder).train(resume_from_checkpoint=str(folder / "checkpoint-3"))


@fault("resume-incomplete")
def optimiser_state_is_never_loaded(broken, folder):
    model = tiny.model()
    first = torch.optim.AdamW(model.parameters())
    loop(model, optimizer=first, steps=3)
    checkpoint = {"optimizer": first.state_dict()}
    model = tiny.model()
    second = torch.optim.AdamW(model.parameters())
    if not broken:
        second.load_state_dict(checkpoint["optimizer"])
    loop(model, optimizer=second, steps=3)


@fault("loss-not-finite")
def logarithm_of_zero(broken, folder):
    def loss(model, batch):
        return model(**batch).loss - torch.tensor(0.0 if broken else 1.0).log()

    loop(loss=loss)


@fault("loss-zero")
def one_answer_learnt_by_heart(broken, folder):
    model = tiny.model()
    model.lm_head = torch.nn.Linear(32, tiny.VOCAB)
    model.lm_head.bias.data[END] = 100.0 * broken
    loop(model, [kit.row(prompt, "") for prompt, _ in kit.pairs()], steps=12)


@fault("loss-flat")
def rate_far_too_low(broken, folder):
    loop(kit.lora(), steps=24, lr=1e-7 if broken else 1e-2)


@fault("loss-spikes")
def weights_overwritten_in_mid_run(broken, folder):
    def after(model, step):
        if broken and step == 25:
            model.lm_head.weight.data.normal_(std=3)

    loop(steps=40, size=2, after=after)


@fault("overfitting")
def many_epochs_on_few_rows(broken, folder):
    kit.trainer(
        folder,
        data=rows(4 if broken else 160),
        held_out=rows(8, seed=1),
        max_steps=40,
        learning_rate=1e-2,
        lr_scheduler_type="constant",
        eval_strategy="steps",
        eval_steps=4,
    ).train()


@pytest.mark.parametrize("name", FAULTS)
def test_the_cause_is_named_first_and_once(name, tmp_path):
    job, codes, crashes, confirmed = FAULTS[name]
    run = watched(job, True, tmp_path, crashes=crashes)
    assert alarms(run) == codes, run.findings
    assert run.findings[0].fix
    assert run.findings[0].confirmed or not confirmed


@pytest.mark.parametrize("name", FAULTS)
def test_the_healthy_twin_is_clean(name, tmp_path):
    run = watched(FAULTS[name][0], False, tmp_path)
    assert not alarms(run), run.findings
    assert run.metrics
