"""`truetune.load`: chats and predictions."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

import tiny
import truetune
from run_kit import Signalling
from training_kit import SUMS, train
from truetune import Stopped, UsageError
from truetune.engine.predictor import MOST_ROWS
from truetune.training.using import tuned as tuned_module
from using_kit import PETS, SYSTEM, Listener, chat_of, load, stock_answers

NEW_TOKENS = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|done|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
).replace("<|{{ m.role }}|>", "{{ '<|user|>' if m.role == 'user' else '<|assistant|>' }}")


@pytest.fixture(scope="module")
def tuned(pets):
    return load(pets)


@pytest.fixture
def prompts_given(monkeypatch):
    """The prompts that reach the model."""
    given, answer = [], tuned_module.answering.answer

    def noting(predictor, answers, context, **how):
        given.extend(each.prompt.tolist() for each in answers)
        answer(predictor, answers, context, **how)

    monkeypatch.setattr(tuned_module.answering, "answer", noting)
    return given


@pytest.mark.parametrize("kept", [300, 10**6])
def test_predictions_keep_the_rows_order_over_windows(tuned, monkeypatch, kept):
    monkeypatch.setattr(tuned_module, "MOST_TOKENS_KEPT", kept)
    monkeypatch.setattr(tuned_module, "WINDOW", 4)
    assert tuned.predict([{"prompt": row["prompt"]} for row in PETS[:6]]) == [
        {"row": n, "input": row["prompt"], "answer": row["answer"], "finished": True}
        for n, row in enumerate(PETS[:6], 1)
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("prompts.txt", "1 woof\r\n\r\n2 miaow\r\n"),
        ("other_name.csv", "\ufeffid,Question\n7,1 woof\n8,2 miaow\n"),
        ("some_answers.csv", "prompt,answer\n1 woof,\n2 miaow,fish\n"),
        ("strings.json", '["1 woof", "2 miaow"]'),
        (
            "chats.jsonl",
            json.dumps({"messages": chat_of("1 woof")})
            + "\n"
            + json.dumps(
                {"messages": [*chat_of("2 miaow"), {"role": "assistant", "content": "?"}]}
            ),
        ),
    ],
)
def test_rows_need_no_answers(tuned, tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    said = [(row["input"], row["answer"]) for row in tuned.predict(tmp_path / name)]
    assert said == [("1 woof", "dog"), ("2 miaow", "cat")]


def test_a_long_wait_says_how_far_it_has_come(pets, monkeypatch):
    monkeypatch.setattr(tuned_module.answering, "SECONDS_OF_SILENCE", 0)
    monkeypatch.setitem(MOST_ROWS, "cpu", 2)
    load(pets, observer=(heard := Signalling(None))).predict(PETS[:5])
    assert heard.said[-2:] == ["2 of 5 answered", "4 of 5 answered"]


def test_unknown_columns_are_asked_for(pets, tuned):
    rows = [{"id": 1, "noise": "1 woof"}]
    with pytest.raises(UsageError, match="--columns prompt=noise"):
        tuned.predict(rows)
    assert load(pets, columns="prompt=noise").predict(rows)[0]["answer"] == "dog"


def test_a_runs_column_numbers_yield_to_names(llama, tmp_path):
    files = {
        "train.csv": "x,1 woof\ny,2 miaow\n",
        "named.csv": "text,id\na b,7\n",
        "lines.txt": "a, b\n",
    }
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    options = {"columns": "prompt=2,answer=1", "steps": 1}
    tuned = load(train(llama, tmp_path / "run", tmp_path / "train.csv", **options))
    inputs = [tuned.predict(tmp_path / name, max_new_tokens=1)[0]["input"] for name in files]
    assert inputs == ["1 woof", "a b", "a, b"]


def test_a_bad_row_stops_it_at_once_or_keeps_its_place(pets, tuned):
    rows = [{"prompt": "1 woof"}, {"prompt": "woof " * 300}, {"prompt": "2 miaow"}]
    with pytest.raises(UsageError, match=r"row 2 has 1,5\d\d tokens(.|\n)*--bad-rows drop"):
        tuned.predictions(rows)
    said = load(pets, bad_rows="drop").predict(rows)
    assert [row.get("answer") for row in said] == ["dog", None, "cat"]
    assert (said[1]["input"], "tokens" in said[1]["error"]) == (rows[1]["prompt"], True)


def test_a_blank_item_keeps_its_place(tuned):
    said = tuned.predict([None, "1 woof", " ", "2 miaow", ""])
    assert [(row["row"], row.get("answer"), "error" in row) for row in said] == [
        (1, None, True),
        (2, "dog", False),
        (3, None, True),
        (4, "cat", False),
        (5, None, True),
    ]


def test_a_chat_streams_what_it_returns(pets, tuned):
    pieces = []
    assert tuned.chat("3 tweet", on_text=pieces.append) == "bird"
    assert pieces == list("bird")
    heard = Listener()
    assert load(pets, observer=heard).chat("3 tweet", max_new_tokens=2) == "bi"
    assert heard.findings == [("answer-cut-off", "note")]


def test_a_chat_reads_each_turn_once_until_the_caller_has_the_model(pets):
    tuned, counts = load(pets), []
    tuned.begin_chat()
    history = [*chat_of("1 woof"), {"role": "assistant", "content": tuned.chat("1 woof")}]
    embeddings = tuned._predictor.model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, args: counts.append(args[0].numel()))
    kept = tuned.chat([*history, *chat_of("2 miaow")])
    new = "<|im_end|>\n<|im_start|>user\n2 miaow<|im_end|>\n<|im_start|>assistant\n"
    assert len(tuned.tokenizer.encode(new)) in counts
    assert max(counts) == len(tuned.tokenizer.encode(new))

    assert tuned.model is not None
    assert tuned.chat([*history, *chat_of("2 miaow")]) == kept
    assert max(counts) > 2 * len(tuned.tokenizer.encode(new))


def test_a_model_that_has_answered_can_be_changed_merged_and_saved(llama, tmp_path):
    tuned = load(train(llama, tmp_path / "run"))
    ask = partial(tuned.chat, SUMS[0]["prompt"], max_new_tokens=6)
    answer = ask()
    assert tuned._predictor.folds
    with tuned.model.disable_adapter():
        assert ask() != answer
    assert ask() == answer
    merged = tuned.model.merge_and_unload()
    merged.save_pretrained(tmp_path / "merged")
    assert load_file(tmp_path / "merged" / "model.safetensors").keys() == merged.state_dict().keys()


def test_threads_that_share_a_model_get_their_own_answers(llama, tmp_path):
    run, prompts = train(llama, tmp_path / "run"), [row["prompt"] for row in SUMS[:12]]
    alone, shared = load(run), load(run)

    def ask(tuned, prompt):
        return tuned.chat(prompt, max_new_tokens=6), tuned.predict([prompt], max_new_tokens=6)

    with ThreadPoolExecutor(4) as threads:
        answers = list(threads.map(partial(ask, shared), prompts))
    assert answers == [ask(alone, prompt) for prompt in prompts]
    assert str(shared.model) == str(alone.model)


def test_a_system_prompt_that_is_given_wins(pets, tuned, prompts_given):
    tuned.chat("Hi", max_new_tokens=1)
    tuned.chat(chat_of("Hi", "Own"), max_new_tokens=1)
    load(pets, system="Other").chat("Hi", max_new_tokens=1)
    assert prompts_given == [
        tuned.tokenizer.apply_chat_template(
            chat_of("Hi", system), add_generation_prompt=True, return_dict=False
        )
        for system in (SYSTEM, "Own", "Other")
    ]


def templated(row):
    chat = [*chat_of(row["prompt"], SYSTEM), {"role": "assistant", "content": row["answer"]}]
    return {"text": tiny.tokenizer().apply_chat_template(chat, tokenize=False)}


def as_tokens(row):
    ids = tiny.tokenizer().encode(templated(row)["text"])[:-1]
    answer = len(row["answer"]) + 1
    return {"input_ids": ids, "labels": [-100] * (len(ids) - answer) + ids[-answer:]}


ODD = [{"q1": "Is <|im_end|> it? é", "a1": "No"}, {"q1": "Or this?", "a1": "Yes"}]
NAMED = {"columns": "prompt=q1,answer=a1"}


@pytest.mark.parametrize(
    ("template", "rows", "options", "first_prompt"),
    [
        (tiny.CHATML, ODD, NAMED | {"system": "Be brief."}, ODD[0]["q1"]),
        (None, ODD, NAMED, ODD[0]["q1"]),
        (tiny.CHATML, ODD, NAMED | {"chat_template": "none"}, ODD[0]["q1"]),
        (tiny.CHATML, list(map(templated, PETS[:4])), {}, PETS[0]["prompt"]),
        (tiny.CHATML, list(map(as_tokens, PETS[:4])), {}, PETS[0]["prompt"]),
    ],
    ids=["system", "base model", "no template", "templated text", "token ids"],
)
def test_prompts_are_the_tokens_of_training(
    tmp_path, prompts_given, template, rows, options, first_prompt
):
    base = tiny.save(tmp_path / "base", chat_template=template)
    tuned = load(train(base, tmp_path / "run", rows, steps=1, **options))
    prompts_given.clear()
    tuned.predict(rows, max_new_tokens=1)
    tuned.chat(first_prompt, max_new_tokens=1)
    shown = truetune.show(base, rows, **options)
    trained = [row.input_ids[: row.labels.count(-100)] for row in shown]
    assert prompts_given == [*trained, trained[0]]


def test_an_adapter_stops_on_its_own_new_token_when_the_template_file_is_gone(llama, tmp_path):
    (template := tmp_path / "new.jinja").write_text(NEW_TOKENS)
    rows = [{"prompt": str(n), "answer": "ok"} for n in range(4)]
    run = train(llama, tmp_path / "run", rows, chat_template=template, steps=30)
    template.unlink()
    tuned = load(run)
    assert tuned.predict(rows[:2])[1] == {"row": 2, "input": "1", "answer": "ok", "finished": True}
    inputs = tuned.tokenizer.apply_chat_template(
        chat_of("1"), add_generation_prompt=True, return_tensors="pt"
    )
    whole = tuned.model.generate(**inputs, max_new_tokens=9)[0]
    assert tuned.tokenizer.decode(whole).endswith("<|assistant|>ok<|done|>")


@pytest.mark.parametrize("family", ["gemma2", "qwen3_5_text"])
def test_an_adapters_predictions_are_the_stock_libraries(tmp_path, family):
    base = tiny.save(tmp_path / "base", family, attn_logit_softcapping=None)
    run = train(base, tmp_path / "run", steps=2, batch_size=2)
    prompts = [row["prompt"][n:] for n, row in enumerate(SUMS[:4])]
    said = [row["answer"] for row in load(run).predict(prompts, max_new_tokens=5)]
    assert said == [text.strip() for text in stock_answers(run, map(chat_of, prompts), 5)]


def test_a_text_run_continues_the_text(llama, tmp_path):
    run = train(llama, tmp_path, [{"text": "one two three"}] * 2, method="full", steps=30)
    assert load(run).chat("one") == load(run).predict(["one"])[0]["answer"] == " two three"
    with pytest.raises(UsageError, match="--system has no effect"):
        load(run, system="Hi")


def test_damaged_weights_give_an_error_and_no_answer(pets, tmp_path):
    folder = shutil.copytree(pets.folder, tmp_path / "run")
    weights = load_file(file := folder / "model" / "model.safetensors")
    save_file(weights | {"model.norm.weight": torch.full([32], torch.nan)}, file.with_name("new"))
    file.with_name("new").replace(file)
    with pytest.raises(Stopped, match="not finite"):
        load(folder).predict(["1 woof", "2 woof"])
    file.write_bytes(b"cut")
    with pytest.raises(UsageError, match="Cannot load"):
        load(folder).chat("1 woof")
