"""The report's answers before and after training."""

import pytest

import tiny
from training_kit import train
from truetune.training.using import showcase
from using_kit import PETS, SYSTEM, chat_of, load

ROWS = [row | {"prompt": f"<b>{row['prompt']}"} for row in PETS[:6]]


@pytest.fixture(autouse=True)
def unhurried(monkeypatch):
    for bound in ("LEAST_SECONDS", "MOST_SECONDS", "LEAST_SECONDS_TO_LOAD"):
        monkeypatch.setattr(showcase, bound, 60)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_they_are_the_base_models_and_the_saved_models(llama, tmp_path, method):
    run = train(llama, tmp_path, ROWS, method=method, steps=4)
    assert [sample.row for sample in run.answers] == [1, 3, 5]
    sample, tokenizer = run.answers[0], tiny.tokenizer()
    inputs = tokenizer.apply_chat_template(
        chat_of(ROWS[0]["prompt"], SYSTEM), add_generation_prompt=True, return_tensors="pt"
    )
    base = tiny.model().generate(**inputs, max_new_tokens=8)[0, inputs["input_ids"].shape[1] :]
    assert (sample.reference, sample.before) == ("dog", tokenizer.decode(base) + "…")
    assert sample.after.removesuffix("…") == load(run).chat(ROWS[0]["prompt"], max_new_tokens=8)
    assert sample.after != sample.before
    assert "&lt;b&gt;0 woof" in (run.folder / "report.html").read_text()


def test_a_failure_costs_the_answers_and_not_the_model(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(showcase.answering, "answer", lambda *_: 1 / 0)
    run = train(llama, tmp_path, ROWS, steps=1)
    assert (run.answers, run.model_dir.is_dir()) == ([], True)


def test_answers_end_when_their_time_is_up(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(showcase._Showcase, "_is_late", lambda *_: True)
    run = train(llama, tmp_path, ROWS, steps=1)
    assert [len(sample.after) for sample in run.answers] == [len("x…")] * 3
