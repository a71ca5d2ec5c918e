"""Faults in the rows, their labels and what each position reads."""

import random
import string
from functools import partial

import torch
import transformers
from torch.nn import functional as F

import doctor_kit as kit
import tiny
from doctor.faults import fault
from doctor_kit import END, changing, collate, loop, rows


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


@fault("classes-unbalanced")
def every_row_has_one_class(broken, folder):
    data = [row | {"labels": 0} if broken else row for row in kit.classed(32)]
    loop(kit.classifier(), data, steps=8)


@fault("attention-leak", confirmed=True)
def recurrence_runs_along_the_rows(broken, folder):
    class Reader(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens, self.head = torch.nn.Embedding(tiny.VOCAB, 8), torch.nn.Linear(8, 2)
            self.reader = torch.nn.LSTM(8, 8, batch_first=not broken)

        def forward(self, ids):
            return self.head(self.reader(self.tokens(ids))[0][:, -1])

    data = [row | {"input_ids": row["input_ids"][:10]} for row in kit.classed()]
    loop(Reader(), data, loss=lambda m, b: F.cross_entropy(m(b["input_ids"]), b["labels"]))


@fault("data-not-shuffled")
def sources_in_one_language(broken, folder):
    draw = random.Random(0)

    def text(letters):
        return "".join(draw.choices(letters, k=30))

    shared = string.ascii_letters
    answers = [kit.WORDS[n % 3] * 2 for n in range(120)] + [text(shared)[:8] for _ in range(120)]
    prompts = [text(shared) + text(shared)[:10] for _ in answers]
    data = [kit.row(f"{prompt}=", answer) for prompt, answer in zip(prompts, answers, strict=True)]
    loop(data=data if broken else draw.sample(data, 240), steps=60, lr=5e-3, shuffle=False)


def sorted_by_length(names):
    def collator(some):
        batch = collate(some)
        order = batch["attention_mask"].sum(1).argsort()
        return batch | {
            name: batch[name][order] for name in ("input_ids", "attention_mask", *names)
        }

    return collator


@fault("labels-misaligned", fix="that order")
def rows_sorted_without_their_classes(broken, folder):
    collator = sorted_by_length([] if broken else ["labels"])
    loop(kit.classifier(), kit.classed(), size=8, steps=8, collator=collator)


@fault("labels-misaligned", fix="that order")
def trainers_rows_sorted_without_their_classes(broken, folder):
    collator = sorted_by_length([] if broken else ["labels"])
    kit.trainer(folder, kit.classifier(), kit.classed(), collator=collator, max_steps=12).train()


def evaluated_on(folder, relabel):
    held_out = [row | {"labels": relabel(row["labels"])} for row in rows(8, seed=1)]
    kit.trainer(folder, held_out=held_out).train()


@fault("labels-misaligned", fix="evaluation rows")
def evaluation_labels_shifted(broken, folder):
    evaluated_on(folder, lambda labels: [*labels[1:], -100] if broken else labels)


@fault("no-targets", fix="evaluation rows")
def evaluation_labels_all_masked(broken, folder):
    evaluated_on(folder, lambda labels: [-100] * len(labels) if broken else labels)


@fault("answer-empty")
def answers_from_an_empty_column(broken, folder):
    opened = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
    loop(data=[kit.row(opened.format(p), "" if broken else a) for p, a in kit.pairs()])
