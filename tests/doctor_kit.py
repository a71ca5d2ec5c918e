"""Small training jobs as people write them, each with the knobs that its faults need."""

import random
import subprocess
import sys
from contextlib import suppress
from functools import cache

import peft
import pytest
import torch
import transformers
from accelerate.state import AcceleratorState, GradientState
from torch.utils.data import DataLoader

import tiny
from truetune.doctor.adapters import pytorch
from truetune.doctor.adapters import trainer as trainer_adapter
from truetune.doctor.session import Watch
from truetune.progress import Observer

WORDS = ["red", "green", "blue", "amber", "violet", "grey", "pink", "teal", "gold", "ivory"]
END = 2
tokenizer = cache(tiny.tokenizer)


def watched(job, *args, crashes=False, **kwargs):
    """The job's run, found as `truetune watch` finds it. The doctor itself must not fail."""
    with suppress(*[Exception] * crashes), Watch(None, Observer()) as watch:
        pytorch.install(watch)
        trainer_adapter.install(watch)
        job(*args, **kwargs)
    AcceleratorState._reset_state(reset_partial_state=True)  # it outlives the job
    GradientState._reset_state()
    assert not [f for f in watch.findings if "doctor itself" in f.message]
    return watch.run


def in_two_processes(*command):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return subprocess.run([*launch, *local, *command], capture_output=True, text=True, timeout=300)


def alarms(run):
    return [finding.code for finding in run.findings if finding.severity != "note"]


def pairs(count=64, seed=0):
    """Distinct prompts of several lengths, each with an answer that follows from it."""
    draw = random.Random(seed)
    for number in range(count):
        words = draw.choices(WORDS, k=draw.randint(1, 3))
        yield f"{draw.randrange(100)}.{seed}.{number} {' '.join(words)}", " ".join(reversed(words))


def row(prompt, answer, end=(END,)):
    asked, said = tokenizer().encode(prompt), [*tokenizer().encode(answer), *end]
    return {"input_ids": asked + said, "labels": [-100] * len(asked) + said}


def rows(count=64, seed=0, end=(END,)):
    return [row(f"{prompt}=", answer, end) for prompt, answer in pairs(count, seed)]


def chat_rows(prefill=""):
    opened = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
    return [row(opened.format(p) + prefill.format(p), answer) for p, answer in pairs()]


def classed(count=64, seed=0):
    return [
        {"input_ids": tokenizer().encode(prompt), "labels": int(len(answer) > 8)}
        for prompt, answer in pairs(count, seed)
    ]


def collate(batch, side="right"):
    def padded(name, filler, values=None):
        tensors = [torch.tensor(each) for each in values or [row[name] for row in batch]]
        return torch.nn.utils.rnn.pad_sequence(tensors, True, filler, side)

    ones = [[1] * len(row["input_ids"]) for row in batch]
    made = {"input_ids": padded("input_ids", END), "attention_mask": padded("", 0, ones)}
    if "labels" in batch[0]:
        listed = isinstance(batch[0]["labels"], list)
        classes = None if listed else torch.tensor([row["labels"] for row in batch])
        made["labels"] = padded("labels", -100) if listed else classes
    return made


def changing(**changes):
    """A collator whose batches have some fields made anew."""

    def collator(some):
        batch = collate(some)
        batch |= {name: change(batch) for name, change in changes.items()}
        return {name: value for name, value in batch.items() if value is not None}

    return collator


def classifier(family="llama", **changes):
    config = transformers.AutoConfig.for_model(family, **tiny.SHAPE | changes)
    torch.manual_seed(0)
    return transformers.AutoModelForSequenceClassification.from_config(config)


def encoder_decoder():
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=tiny.VOCAB, decoder_start_token_id=0, **sizes)
    torch.manual_seed(0)
    return transformers.T5ForConditionalGeneration(config)


def translations():
    encode = tokenizer().encode
    return [{"input_ids": encode(p), "labels": [*encode(a), END]} for p, a in pairs()]


def lora(model=None, **settings):
    config = peft.LoraConfig(r=4, **{"target_modules": ["q_proj", "v_proj"]} | settings)
    return peft.get_peft_model(model or tiny.model(), config)


def own_loss(model, batch):
    return model(**batch).loss


def logits_and_labels(model, batch):
    logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    return logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten()


def update(model, optimizer, loss):
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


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


def loop(
    model=None,
    data=None,
    *,
    steps=6,
    size=4,
    lr=1e-3,
    optimizer=torch.optim.AdamW,
    schedule=None,
    collator=collate,
    loss=own_loss,
    update=update,
    autocast=None,
    shuffle=True,
    seed=0,
    after=None,
):
    """`optimizer`, `schedule`, `loss`, `update` and `after` are the parts that people rewrite."""
    model = (tiny.model() if model is None else model).train()
    words = tokenizer()  # a script has it in a variable, where the doctor looks
    torch.manual_seed(seed)
    loader = DataLoader(data or rows(), size, shuffle, collate_fn=collator)
    if not isinstance(optimizer, torch.optim.Optimizer):
        optimizer = optimizer(model.parameters(), lr=lr)
    scheduler = schedule and schedule(optimizer)
    batches = (batch for _ in range(steps) for batch in loader)
    for step, batch in zip(range(1, steps + 1), batches, strict=False):
        with torch.autocast("cpu", autocast, autocast is not None):
            value = loss(model, batch)
        update(model, optimizer, value)
        if scheduler:
            scheduler.step()
        if after:
            after(model, step)
    return model, words


def arguments(folder, kind=transformers.TrainingArguments, **changes):
    settings = {
        "max_steps": 6,
        "per_device_train_batch_size": 4,
        "learning_rate": 1e-3,
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    return kind(output_dir=str(folder), **settings | changes)


def trainer(
    folder,
    model=None,
    data=None,
    held_out=None,
    collator=collate,
    kind=transformers.Trainer,
    **changes,
):
    return kind(
        model=model or tiny.model(),
        args=arguments(folder, **changes),
        train_dataset=data or rows(),
        eval_dataset=held_out,
        data_collator=collator,
        processing_class=tokenizer(),
    )


def chats(count=32, **extra):
    return [
        {
            "messages": [
                {"role": "user", "content": prompt},
                {"role": "assistant", "content": answer, **extra},
            ]
        }
        for prompt, answer in pairs(count)
    ]


def sft(folder, records, model=None, words=None, adapter=None, **changes):
    datasets, trl = map(pytest.importorskip, ("datasets", "trl"))
    return trl.SFTTrainer(
        model=model or tiny.model(),
        args=arguments(folder, trl.SFTConfig, **changes),
        train_dataset=datasets.Dataset.from_list(records),
        processing_class=words or tiny.tokenizer(),
        peft_config=adapter,
    )
