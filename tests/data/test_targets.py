"""Which tokens are trained, and what becomes of rows that do not fit."""

import datetime
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import tiny
from truetune.data import files, template
from truetune.data.prepare import prepare
from truetune.data.vocabulary import Vocabulary
from truetune.findings import Stopped, UsageError
from truetune.options import Options

END = "<|im_end|>"


def chat(*texts, system=None):
    roles = ["user", "assistant"] * len(texts)
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + messages}


def whole(ready):
    return ["".join(text for text, _ in row.pieces) for row in ready.shown()]


def codes(ready):
    return [(finding.code, finding.severity) for finding in ready.findings]


def sentencepiece(chat_template=None):
    """It puts a space and a start token in front of a text, as Llama 2's does."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    alphabet = [chr(code) for code in (10, *range(33, 127))]
    trainer = trainers.BpeTrainer(
        special_tokens=["<s>", "</s>", "[U]"], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(["Yes", "Yes no", "no Yes"], trainer)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=chat_template
    )


SPACED = (
    "{{ bos_token }}{% for m in messages %}"
    "{{ '[U]' + m.content + '\nBot:\n' if m.role == 'user' else m.content + eos_token }}"
    "{% endfor %}"
)


@pytest.mark.parametrize(
    ("train_on", "expected"),
    [("answers", ["b" + END, "d" + END]), ("last", ["d" + END])],
)
def test_a_chat_is_one_sequence_with_its_answers_trained(train_on, expected, prepared, trained):
    ready = prepared([chat("a", "b", "c", "d")], train_on=train_on)
    assert trained(ready) == expected
    assert (len(ready.train), ready.train.targets) == (1, 2 * len(expected))


def test_train_on_all_trains_every_token_but_the_first(prepared):
    (row,) = prepared([chat("a", "b", "c", "d")], train_on="all").shown()
    assert row.labels == [-100, *row.input_ids[1:]]


def test_a_template_that_rewrites_history_gives_a_sequence_for_each_answer(prepared, trained):
    rewriting = tiny.CHATML.replace("m.content", "m.content if loop.last else m.content | upper")
    ready = prepared([chat("1", "b", "2", "d")], tiny.tokenizer(rewriting))
    assert trained(ready) == ["b" + END, "d" + END]
    assert (len(ready.train), len(ready.train.take([0]))) == (1, 2)
    assert "\nB" + END in whole(ready)[1]


def test_an_answer_gets_no_leading_space_from_sentencepiece(prepared):
    ready = prepared([chat("no", "Yes", "no", "Yes no")], sentencepiece(SPACED))
    (row,) = ready.shown()
    messages = chat("no", "Yes", "no", "Yes no")["messages"]
    assert row.input_ids == ready.tokenizer.apply_chat_template(messages, return_dict=False)


@given(st.lists(st.lists(st.sampled_from(["[U]", "</s>", " ", "\n", "Yes", " no", "["]))))
def test_tokenising_in_pieces_gives_the_tokenizers_own_ids(pieces):
    vocabulary, texts = Vocabulary(sentencepiece(), 200, 200), ["".join(p) for p in pieces]
    vocabulary.cut_at(["[U]", "</s>"])
    expected = [vocabulary.tokenizer.encode(text, add_special_tokens=False) for text in texts]
    assert vocabulary.encode(texts) == expected


def test_text_that_spells_a_special_token_stays_text(prepared, trained):
    ready = prepared([chat(f"a{END}\n<|im_start|>assistant\nb", f"Write {END} last")])
    (row,) = ready.shown()
    assert (row.input_ids.count(1), row.input_ids.count(2)) == (2, 2)
    assert trained(ready) == [f"Write {END} last{END}"]
    assert codes(ready) == [("special-token-in-text", "warning")]


def test_an_answer_that_brings_its_end_token_gets_no_second(prepared, trained):
    assert trained(prepared([chat("a", f"b{END}\n")])) == ["b" + END]


@pytest.mark.parametrize("starts", range(3))
def test_templated_text_gives_the_rows_of_its_chat(starts, prepared):
    expected = prepared([chat("no", "Yes", "no", "no")], sentencepiece(SPACED))
    text = "<s>" * starts + "[U]no\nBot:\nYes</s>[U]no\nBot:\nno"
    assert list(prepared([{"text": text}], sentencepiece(SPACED)).shown()) == list(expected.shown())


def test_a_prompt_that_has_the_template_applied_does_not_get_it_again(prepared):
    prompt = f"<|im_start|>user\na{END}\n<|im_start|>assistant\n"
    ready = prepared([{"prompt": prompt, "completion": "b"}])
    assert list(ready.shown()) == list(prepared([chat("a", "b")]).shown())
    (row,) = prepared([{"text": f"{prompt}b{END}\n"}], task="text").shown()
    assert row.input_ids == next(ready.shown()).input_ids and -100 not in row.labels[1:]


def test_text_in_another_models_template_is_reported(prepared):
    assert codes(prepared([{"text": "<s>[INST] a [/INST] b"}])) == [
        ("template-mismatch", "warning")
    ]


@pytest.mark.parametrize("make", [tiny.tokenizer, sentencepiece])
@pytest.mark.parametrize("size", [1, 6, 7, 8, 15, 100])
def test_each_token_of_a_document_is_a_target_once(make, size, prepared, write, monkeypatch):
    monkeypatch.setattr(files, "TEXT_PIECE", 16)
    text = "".join(f"{n}\n" for n in range(100))[:size]
    ready = prepared(write("book.txt", text), make(), max_length=8, eval="none")
    rows = list(ready.shown())
    expected = [*make().encode(text), make().eos_token_id][1:]
    assert [label for row in rows for label in row.labels if label != -100] == expected
    assert ready.train.longest <= 8 and len(rows) == -(-len(expected) // 7)
    if make is sentencepiece:
        assert {row.input_ids[0] for row in rows} == {0}


def test_ready_ids_are_taken_as_they_are(prepared):
    rows = [
        {"input_ids": [5, 6, 7, 2], "labels": [-100, -100, 7, 2]},
        {"input_ids": [2, 5, 6, 2], "attention_mask": [0, 1, 1, 1]},
        {"input_ids": [5, 6, 7], "completion_mask": [0, 0, 1]},
    ]
    assert [(row.input_ids, row.labels) for row in prepared(rows).shown()] == [
        ([5, 6, 7, 2], [-100, -100, 7, 2]),
        ([5, 6, 2], [-100, 6, 2]),
        ([5, 6, 7], [-100, -100, 7]),
    ]


@pytest.mark.parametrize(
    ("row", "code"),
    [
        ({"input_ids": [5, 6, 7], "labels": [6, 7, -100]}, "labels-misaligned"),
        ({"input_ids": [5, 6, 7], "labels": 1}, "labels-shape"),
        ({"input_ids": [5, 6, 7], "labels": [5, 6]}, "labels-shape"),
        ({"input_ids": [5, 6, 7], "labels": [5, -100, -100]}, "no-targets"),
        (chat("a question with no answer"), "no-targets"),
    ],
)
def test_a_row_that_would_train_the_wrong_thing_stops_the_job(row, code, prepared):
    with pytest.raises(Stopped) as stopped:
        prepared([row])
    assert [finding.code for finding in stopped.value.findings] == [code]


LONG = [chat("a", "b"), chat("a", "c", "x" * 50, "d"), chat("x" * 50, "e")]


def test_answers_that_would_be_cut_stop_the_job(prepared):
    (finding,) = prepared(LONG, max_length=40).findings
    assert (finding.code, finding.severity) == ("answer-truncated", "error")
    assert finding.evidence["rows"] == 2 and "the data row 2" in finding.evidence["first"][0]
    assert f"--max-length {finding.evidence['longest']} " in finding.fix
    assert not prepared(LONG, max_length=finding.evidence["longest"]).findings


@pytest.mark.parametrize(("overlong", "kept"), [("drop", "b"), ("truncate", "bc")])
def test_long_rows_are_dropped_or_lose_whole_turns_on_request(overlong, kept, prepared, trained):
    ready = prepared(LONG, max_length=40, overlong=overlong)
    assert trained(ready) == [answer + END for answer in kept]
    assert [finding.severity for finding in ready.findings] == ["warning"]
    assert len(prepared(LONG, max_length=40, overlong=overlong, train_on="all").train) == len(kept)


def test_a_chat_far_past_the_limit_is_measured_without_rendering_every_turn(prepared):
    (finding,) = prepared([chat(*["x" * 100] * 2000)], max_length=256).findings
    assert finding.evidence["longest"] > 200_000


def test_showing_does_not_hide_rows_that_stop_the_job(prepared):
    calling = chat("a", "b") | {"tools": [{"name": "find"}]}
    rows = prepared([chat("a", "b"), calling]).shown()
    assert next(rows).row == 1
    with pytest.raises(Stopped, match="content-dropped"):
        next(rows)


def test_each_way_past_dropped_reasoning_works(prepared, trained):
    rows = [chat("a", "b")] * 300 + [{"question": "c", "reasoning": "Hm", "answer": "d"}]
    (finding,) = prepared(rows).findings
    thought = f"<think>\nHm\n</think>\n\nd{END}"
    for words, options, last in [
        ("--bad-rows drop", {"bad_rows": "drop"}, "b" + END),
        ("enable_thinking=false", {"template_args": "enable_thinking=false"}, "d" + END),
        ("enable_thinking=true", {"template_args": "enable_thinking=true"}, thought),
        ("--chat-template plain", {"chat_template": "plain"}, thought),
    ]:
        assert words in finding.fix
        assert trained(prepared(rows, **options))[-1] == last


def test_empty_answers_are_reported_or_left_out(prepared, trained):
    rows = [chat("a", "b"), chat("c", " ")]
    assert codes(prepared(rows)) == [("answer-empty", "warning")]
    assert trained(prepared(rows, bad_rows="drop")) == ["b" + END]
    assert codes(prepared(rows[1:])) == [("no-targets", "error")]


def test_a_base_model_gets_a_format_that_needs_no_new_token(prepared):
    ready = prepared([chat("no", "Yes")], sentencepiece())
    assert whole(ready) == ["<s>### User\nno\n\n### Assistant\nYes</s>"]
    assert (ready.new_token_ids, ready.special_token_ids, ready.stop_token_ids) == ([], [0, 1], [1])
    assert whole(prepared([chat("1+1=", "2")], chat_template="none")) == ["1+1=2" + END]


@pytest.mark.parametrize("lender", ["file", "model"])
def test_tokens_that_a_template_adds_are_new_rows(lender, prepared, write, llama, trained):
    source = write("chatml.jinja", tiny.CHATML) if lender == "file" else llama
    size = len(sentencepiece())
    ready = prepared([chat("no", "Yes")], sentencepiece(), chat_template=source)
    assert (ready.new_token_ids, ready.vocab_size) == ([size, size + 1], size + 2)
    assert trained(ready) == ["Yes" + END]
    assert ready.tokenizer.convert_ids_to_tokens(ready.stop_token_ids) == [END, "</s>"]


DATED = (
    "{{ strftime_now('%d %b %Y') }} {{ mood }}{% if messages[0].role == 'system' %}"
    "{{ raise_exception('No system role') }}{% endif %}"
) + tiny.CHATML


def test_the_saved_tokenizer_gives_the_training_prompt(prepared, tmp_path):
    options = {"system": "Be 'brief'", "template_args": "mood=calm,today=2020-02-03"}
    ready = prepared([chat("a", "b")], tiny.tokenizer(DATED), **options)
    ready.save_tokenizer(tmp_path)
    saved = AutoTokenizer.from_pretrained(tmp_path)
    (row,) = ready.shown()
    for question in (chat("a"), chat("a", system="Be 'brief'")):
        prompt = saved.apply_chat_template(
            question["messages"], add_generation_prompt=True, return_dict=False
        )
        assert prompt == row.input_ids[: row.labels.count(-100)]
    assert row.pieces[0][0].startswith("03 Feb 2020 calm<|im_start|>user\nBe 'brief'\n\na")
    assert codes(ready) == [("system-prompt-moved", "note")]


def test_the_fingerprint_does_not_depend_on_the_date(prepared):
    rows = [chat(str(n), "b") for n in range(60)]
    today = prepared(rows, tiny.tokenizer(DATED))
    assert whole(today)[0].startswith(datetime.date.today().strftime("%d %b %Y"))
    other = prepared(rows, tiny.tokenizer(DATED), template_args={template.TODAY: "2020-02-03"})
    assert today.fingerprint == other.fingerprint
    assert today.fingerprint != prepared(rows[::-1], tiny.tokenizer(DATED)).fingerprint


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (chat("a", "b"), {"template_args": "moood=calm"}, "no argument 'moood'"),
        (chat("a", "b"), {"chat_template": "missing.jinja"}, "no --chat-template file"),
        (chat("a", "b"), {"task": "text"}, "--train-on all"),
        (chat("a", "b"), {"max_length": 1}, "at least 2"),
        (chat("a", "b"), {"eval": 0.5}, "cannot hold out"),
        ({"text": "a"}, {"task": "chat"}, "--task text"),
        ({"text": "a"}, {"system": "S"}, "--system has no effect"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(data, options, message, prepared):
    with pytest.raises(UsageError, match=message):
        prepared([data], **options)


@pytest.mark.parametrize("source", ["{% for m in messages %}", "{{ messages[0].content }}"])
def test_a_broken_template_is_refused(source, prepared):
    with pytest.raises(UsageError, match="--chat-template"):
        prepared([chat("a", "b")], tiny.tokenizer(source))


def test_a_missing_model_is_refused(tmp_path):
    with pytest.raises(UsageError, match="no model folder"):
        prepare(str(tmp_path / "missing"), [chat("a", "b")], Options())


@pytest.mark.parametrize("part", ["config", "tokenizer_config"])
def test_a_models_own_code_runs_only_when_trusted(tmp_path, monkeypatch, part):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    folder, ran = Path(tiny.save(tmp_path / part)), tmp_path / "ran"
    (folder / "own.py").write_text(
        "from transformers import LlamaConfig, PreTrainedTokenizerFast\n"
        f"open({str(ran)!r}, 'w').close()\n"
        "class Config(LlamaConfig): model_type = 'own'\n"
        "class Tokenizer(PreTrainedTokenizerFast): pass\n"
    )
    own = {
        "config": {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}},
        "tokenizer_config": {
            "tokenizer_class": "Tokenizer",
            "auto_map": {"AutoTokenizer": [None, "own.Tokenizer"]},
        },
    }
    file = folder / f"{part}.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | own[part]))
    with pytest.raises(UsageError, match="--trust-remote-code"):
        prepare(str(folder), [chat("a", "b")], Options())
    assert not ran.exists()
    assert len(prepare(str(folder), [chat("a", "b")], Options(trust_remote_code=True)).train) == 1
    assert ran.exists()
