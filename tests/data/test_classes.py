"""A classifier's rows: the stock tokens of a text, and then the index of its label."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

import tiny
from truetune.data.class_texts import ClassTexts
from truetune.data.examples import Labelled
from truetune.data.prepare import prepare
from truetune.data.sharing import share_saved
from truetune.data.vocabulary import Vocabulary
from truetune.findings import UsageError
from truetune.options import Options
from truetune.training.data_proof import describe, prove_data

PAIR = [{"text": "abcdefghij", "label": "yes"}, {"text": "k", "label": "no"}]


def rows(labels):
    return [{"text": f"row {at}", "label": label} for at, label in enumerate(labels)]


def texts(ready):
    return [row.pieces[0][0] for row in ready.shown()]


@pytest.fixture(scope="module")
def roberta(tmp_path_factory):
    return tiny.save_encoder(tmp_path_factory.mktemp("roberta"), "roberta")


@pytest.fixture(scope="module")
def stock(roberta):
    return AutoTokenizer.from_pretrained(roberta)


def test_a_row_is_the_stock_tokens_and_then_its_label(roberta, stock):
    ready = prepare(roberta, PAIR, Options())
    ids, row = stock("abcdefghij")["input_ids"], ready.train.take([0])[0]
    assert (ready.task, ready.labels) == ("classify", ["no", "yes"])
    assert row.ids.tolist() == [*ids, 1]
    assert row.target_positions.tolist() == [len(ids)]
    shown = ready.show(row)
    assert (shown.input_ids, shown.labels, shown.label) == (ids, [-100] * 11 + [1], "yes")


def test_a_label_is_not_taken_for_a_token(prepared):
    labels = list(range(300))  # more than there are tokens
    ready = prepared(rows(labels), task="classify", eval="none", max_length=7)
    assert prove_data(ready) == []
    assert ready.special_token_ids == ready.new_token_ids == []
    assert describe(ready)["tokens"] == sum(len(f"row {at}") for at in labels)
    assert share_saved([ready.train.take([0])]) == 0


@pytest.mark.parametrize(
    ("labels", "names", "indices"),
    [
        ([10, *range(10)], [str(n) for n in range(11)], [10, *range(10)]),
        ([5, -1, 20], ["-1", "5", "20"], [1, 0, 2]),
        ([True, False], ["false", "true"], [1, 0]),
        (["True", "false", "True", "TRUE"], ["false", "True"], [1, 0, 1, 1]),
        ([1, 0, 1.0, 1], ["0", "1"], [1, 0, 1, 1]),
        ([4.5, 0.5] * 2, ["0.5", "4.5"], [1, 0, 1, 0]),
        (["spam ", "ham", "spam"], ["ham", "spam"], [1, 0, 1]),
    ],
)
def test_labels_are_words_numbers_or_booleans(prepared, labels, names, indices):
    ready = prepared(rows(labels))
    assert (ready.labels, ready.train.classes.tolist()) == (names, indices)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (rows(["a", "a"]), {}, "at least two classes"),
        (rows([0.13, 0.5, 0.72]), {"task": "classify"}, "regression's target"),
        (rows(range(100, 130)), {}, "regression's target.*--task classify"),
        (rows(f"reply {n}" for n in range(30)), {}, "free text.*--task chat"),
        (rows([["a"], ["a", "b"]]), {}, "They are lists"),
        ([{"text": "a"}], {"task": "classify"}, "one of labels"),
        ([{"x": "a", "y": "b"}], {"task": "classify"}, "--columns text=x,label=y"),
        (PAIR, {"train_on": "all"}, "--train-on has no effect.*--task chat"),
        (PAIR, {"chat_template": "plain"}, "--chat-template has no effect"),
        (PAIR, {"task": "chat", "keep": "end"}, "--keep has no effect"),
        (PAIR, {"system": "Judge.", "max_length": 8, "overlong": "truncate"}, "no room"),
        ([*PAIR, {"text": "<|im_end|>", "label": "no"}], {}, "row 3 has no token to read"),
    ],
)
def test_what_a_classifier_cannot_learn_is_refused(prepared, data, options, message):
    with pytest.raises(UsageError, match=f"(?s){message}"):
        prepared(data, **options)


def test_the_task_can_be_named(prepared, trained):
    assert trained(prepared(PAIR, task="chat")) == ["yes<|im_end|>", "no<|im_end|>"]
    pairs = [{"question": row["text"], "answer": row["label"]} for row in PAIR]
    assert prepared(pairs, task="classify").labels == ["no", "yes"]


def test_a_label_that_only_evaluation_has(prepared):
    held = [{"text": "l", "label": "maybe"}, {"text": "m", "label": "yes"}]
    (finding,) = prepared(PAIR, eval=held).findings
    assert (finding.code, finding.severity) == ("label-unseen", "error")
    assert "'maybe'" in finding.evidence["first"][0]
    assert prepared(PAIR, eval=held, bad_rows="drop").eval.classes.tolist() == [1]


def test_no_class_is_held_out_whole(prepared):
    ready = prepared(rows(["a", "b"] * 20 + list("cdefghij")), eval=0.5)
    assert len(ready.eval) > 10
    assert set(ready.train.classes.tolist()) == set(range(10))


def test_dropping_long_rows_cannot_leave_one_class(prepared):
    ready = prepared(PAIR, max_length=4, overlong="drop")
    assert ("classes-unbalanced", "error") in [(f.code, f.severity) for f in prove_data(ready)]


@pytest.mark.parametrize(("keep", "kept"), [("start", "abcd"), ("end", "ghij"), ("both", "abij")])
def test_truncation_spares_special_tokens_and_the_system_prompt(roberta, keep, kept):
    options = Options(max_length=10, overlong="truncate", keep=keep, system="S:")
    wrapped = [f"<|endoftext|>S:\n\n{text}<|im_end|>" for text in (kept, "k")]
    assert texts(prepare(roberta, PAIR, options)) == wrapped


@given(text=st.text("ab é", min_size=1), keep=st.sampled_from(["start", "end"]))
def test_the_tokenizer_is_left_to_truncate_as_training_does(stock, text, keep):
    cutter = ClassTexts(Vocabulary(stock, tiny.VOCAB, 62), 7, keep)
    (ids,) = cutter.whole([Labelled("", text)])
    assert cutter.fitted(ids) == stock(text, truncation=True)["input_ids"]


def test_roberta_reads_two_tokens_less_than_its_config_says(roberta):
    ready = prepare(roberta, [*PAIR, {"text": "a" * 61, "label": "no"}], Options())
    (finding,) = ready.findings
    assert (ready.max_length, finding.code) == (62, "answer-truncated")
    assert "--keep" in finding.fix


def test_no_text_ends_in_the_pad_token(prepared):
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token = None
    ready = prepared([{"text": "a<|im_end|>b<|im_end|>", "label": "yes"}, PAIR[1]], tokenizer)
    assert ready.tokenizer.pad_token == "<|im_end|>"
    assert texts(ready) == ["a<|im_end|>b", "k"]


def test_a_classifier_keeps_its_classes_when_it_is_trained_on(tmp_path):
    folder = tiny.save(tmp_path, id2label={0: "yes", 1: "maybe", 2: "no"})
    assert prepare(folder, PAIR, Options()).labels == ["yes", "maybe", "no"]
    assert prepare(folder, rows(["yes", "never"]), Options()).labels == ["never", "yes"]


def test_the_cache_keeps_the_labels_and_tells_cuts_apart(llama, write):
    data = write("rows.jsonl", "\n".join(map(json.dumps, PAIR)))
    for keep, kept in [("start", "abc"), ("end", "hij"), ("start", "abc")]:
        ready = prepare(llama, data, Options(max_length=3, overlong="truncate", keep=keep))
        assert (texts(ready), ready.labels) == ([kept, "k"], ["no", "yes"])
