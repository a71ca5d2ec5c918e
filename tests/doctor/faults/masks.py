"""Faults in what the labels' mask and the attention mask leave out."""

from torch.nn import functional as F

import doctor_kit as kit
from doctor.faults import fault
from doctor_kit import END, changing, collate, loop, rows


def masking(data, length):
    """The rows with their first `length(prompt's length)` labels masked, and no others."""
    for row in data:
        count = length(row["labels"].count(-100))
        yield row | {"labels": [-100] * count + row["input_ids"][count:]}


def inverted(row):
    pairs = zip(row["input_ids"], row["labels"], strict=True)
    return row | {"labels": [token if label < 0 else -100 for token, label in pairs]}


@fault("answer-masked", fix="len(prompt_ids)")
def mask_runs_past_the_separator(broken, folder):
    loop(data=list(masking(rows(), lambda prompt: prompt + 2 * broken)))


@fault("answer-masked")
def mask_runs_into_the_assistants_turn(broken, folder):
    loop(data=list(masking(kit.chat_rows(), lambda prompt: prompt + broken)))


@fault("answer-masked")
def mask_runs_into_the_records_answer(broken, folder):
    records = [{"question": p, "answer": f" so {a}"} for p, a in kit.pairs()]
    data = [kit.row(record["question"], record["answer"]) for record in records]
    loop(data=list(masking(data, lambda prompt: prompt + (5 + prompt % 2) * broken)))


@fault("answer-masked")
def only_the_stop_token_is_trained(broken, folder):
    bare = [r | {"labels": [-100] * (len(r["labels"]) - 1) + [END]} for r in rows()]
    loop(data=bare if broken else rows())


@fault("loss-on-prompt")
def mask_ends_within_the_prompt(broken, folder):
    loop(data=list(masking(kit.chat_rows(), lambda prompt: prompt - 18 * broken)))


@fault("answer-masked", fix="Turn the mask round")
def only_prompts_are_trained(broken, folder):
    loop(data=[inverted(row) if broken else row for row in rows()])


@fault("answer-masked", fix="Turn the mask round")
def only_the_users_turns_are_trained(broken, folder):
    loop(data=[inverted(row) if broken else row for row in kit.chat_rows()])


@fault("answer-masked", fix="never by a token's id")
def an_ordinary_token_is_masked_as_padding(broken, folder):
    pad = kit.tokenizer().encode("l" if broken else "~")[0]
    masked = changing(labels=lambda b: b["labels"].masked_fill(b["labels"] == pad, -100))
    loop(collator=masked, size=8)


@fault("loss-on-prompt", fix="-100, not with 0")
def prompts_masked_with_zero(broken, folder):
    def loss(model, batch):
        return F.cross_entropy(*kit.logits_and_labels(model, batch), ignore_index=-100 * broken)

    loop(collator=changing(labels=lambda batch: batch["labels"].clamp_min(0)), loss=loss)


@fault("loss-on-padding", fix="-100, not with 0")
def labels_padded_with_zero(broken, folder):
    padded = changing(labels=lambda b: b["labels"].masked_fill(b["attention_mask"] == 0, 0))
    loop(collator=padded if broken else collate)


@fault("loss-on-prompt", fix="DataCollatorForSeq2Seq")
def collator_overwrites_the_rows_labels(broken, folder):
    whole = changing(labels=lambda b: b["input_ids"].masked_fill(b["attention_mask"] == 0, -100))
    kit.trainer(folder, collator=whole if broken else collate).train()


@fault("tokens-hidden", fix="attention_mask")
def attention_mask_hides_the_prompt(broken, folder):
    loop(collator=changing(attention_mask=lambda b: b["labels"] != -100) if broken else collate)


@fault("tokens-hidden")
def attention_mask_inverted(broken, folder):
    loop(collator=changing(attention_mask=lambda b: b["attention_mask"] != broken))


@fault("tokens-hidden", fix="pad_token_id")
def attention_mask_made_from_the_pad_id(broken, folder):
    by_id = changing(attention_mask=lambda batch: batch["input_ids"] != END)
    loop(data=kit.chat_rows(), collator=by_id if broken else collate)


@fault("positions-wrong")
def mask_passed_as_positions(broken, folder):
    def positions(batch):
        return batch["attention_mask"] if broken else batch["attention_mask"].cumsum(1) - 1

    loop(collator=changing(position_ids=positions))


@fault("token-untrained", crashes=True, fix="clone")
def labels_masked_in_the_ids_themselves(broken, folder):
    def labels(batch):
        copied = batch["input_ids"] if broken else batch["input_ids"].clone()
        return copied.masked_fill_(batch["attention_mask"] == 0, -100)

    loop(collator=changing(labels=labels))


@fault("answer-boundary", fix="add_special_tokens=False")
def stop_token_opens_each_answer(broken, folder):
    loop(data=[kit.row(f"{p}=", "<|im_end|>" * broken + a) for p, a in kit.pairs()])


@fault("duplicate-rows")
def answer_never_filled_in(broken, folder):
    loop(data=[kit.row(f"{p}=", "{answer}" if broken else a) for p, a in kit.pairs()])


@fault("labels-misaligned", fix="decoder_input_ids")
def decoder_reads_its_own_labels(broken, folder):
    shown = changing(decoder_input_ids=lambda batch: batch["labels"].clamp_min(0))
    loop(kit.encoder_decoder(), kit.translations(), collator=shown if broken else collate)


@fault("loss-on-padding")
def decoder_labels_keep_their_padding(broken, folder):
    padded = changing(labels=lambda b: b["labels"].masked_fill(b["labels"] < 0, END))
    loop(kit.encoder_decoder(), data=kit.translations(), collator=padded if broken else collate)
