"""`evaluate` on whole runs."""

import gc
import shutil
import weakref

import pytest

import tiny
from training_kit import SUMS, train
from truetune import Stopped, UsageError
from truetune.engine.generation import Answer
from truetune.training.using.kit import Kit
from using_kit import PETS, SYSTEM, Listener, chat_of, evaluate, stock_answers

UNSEEN = [{"prompt": f"x {row['prompt'][2:]}", "answer": row["answer"]} for row in PETS[:3]]


def test_the_held_out_rows_give_the_losses_that_training_saw(pets):
    scores = evaluate(pets)
    assert list(scores) == ["base", "tuned"]
    assert scores["base"]["loss"] == pytest.approx(pets.eval_losses[0], abs=1e-5)
    assert scores["tuned"]["loss"] == pytest.approx(pets.eval_losses[60], abs=1e-5)
    assert (scores["base"]["exact_match"], scores["tuned"]["exact_match"]) == (0, 1)
    assert scores["tuned"]["rows"] == scores["tuned"]["answers"] == pets.data["eval_rows"]


def test_exact_match_is_that_of_stock_answers_under_the_shared_system_prompt(pets):
    rows = [*UNSEEN, {"prompt": "1 woof", "answer": "do"}, {"prompt": "2 woof", "answer": "dogs"}]
    said = stock_answers(pets, [chat_of(row["prompt"], SYSTEM) for row in rows], 16)
    right = [answer == row["answer"] for answer, row in zip(said, rows, strict=True)]
    assert 0 < sum(right) < len(rows)
    assert evaluate(pets, iter(rows))["tuned"]["exact_match"] == sum(right) / len(rows)


def test_scores_are_the_same_when_every_answer_is_generated(pets, monkeypatch):
    pairs = [("1 woof", "dog"), ("2 miaow", "cab"), ("3 tweet", "bird"), ("4 woof", "do")]
    turns = [[*chat_of(q), {"role": "assistant", "content": a}] for q, a in pairs]
    rows = [*turns, turns[0] + turns[1] + turns[2], turns[3] + turns[0]]
    calls = [{}, {"answer_pattern": "^(..)"}, {"max_new_tokens": 4}]
    followed = [evaluate(pets, rows, **call) for call in calls]
    monkeypatch.setattr(Answer, "follow", lambda *_: False)
    assert followed == [evaluate(pets, rows, **call) for call in calls]
    assert 0 < followed[0]["tuned"]["exact_match"] < 1


def test_a_pattern_picks_what_is_compared(pets):
    rows = [{"prompt": "1 woof", "answer": "a frog"}, {"prompt": "1 miaow", "answer": "none"}]
    heard = Listener()
    tuned = evaluate(pets, rows, answer_pattern="(.)g$", max_new_tokens=6, observer=heard)["tuned"]
    assert (tuned["answers"], tuned["exact_match"]) == (1, 1)
    assert heard.findings == [("pattern-unmatched", "warning")]


def test_training_rows_are_known_again_and_a_limit_samples(pets):
    heard = Listener()
    assert evaluate(pets, PETS, limit=4, observer=heard)["base"]["rows"] == 4
    assert heard.findings == [("eval-overlaps-train", "warning")]


def test_one_model_is_in_memory_at_a_time(pets, monkeypatch):
    loaded, tuned, base = [], Kit.tuned, Kit.base

    def load_tuned(kit):
        predictor = tuned(kit)
        loaded.append(weakref.ref(predictor.model.lm_head.weight))
        return predictor

    def load_base(kit, size):
        gc.collect()
        loaded.append(loaded[0]())
        return base(kit, size)

    monkeypatch.setattr(Kit, "tuned", load_tuned)
    monkeypatch.setattr(Kit, "base", load_base)
    evaluate(pets)
    assert loaded[1] is None


@pytest.mark.parametrize(
    ("data", "options", "said"),
    [
        (None, {"answer_pattern": "("}, "no regular expression"),
        (None, {"answer_pattern": r"\d"}, "matches none of the true answers"),
        (None, {"limit": 0}, "--limit takes a whole number from 1"),
        (None, {"max_new_tokens": -1}, "--max-new-tokens takes"),
        (None, {"system": "Hi"}, "--system has no effect on the held-out rows"),
        (None, {"rank": 4}, "no option 'rank' for a finished run"),
        ([{"prompt": "1 woof"}], {}, "--columns"),
    ],
)
def test_a_wrong_call_is_named(pets, data, options, said):
    with pytest.raises(UsageError, match=said):
        evaluate(pets, data, **options)


def test_rows_that_do_not_fit_stop_it_unless_they_are_dropped(pets):
    rows = [*UNSEEN, {"prompt": "woof " * 300, "answer": "dog"}]
    with pytest.raises(Stopped, match="--overlong drop"):
        evaluate(pets, rows)
    assert evaluate(pets, rows, overlong="drop")["tuned"]["rows"] == 3


def test_without_held_out_rows_it_asks_for_data(pets, tmp_path):
    moved = shutil.copytree(pets.folder, tmp_path / "moved")
    (moved / "held_out.npz").unlink()
    with pytest.raises(UsageError, match="Give DATA"):
        evaluate(moved)


def test_a_base_that_has_moved_is_named_first(pets, tmp_path):
    config = shutil.copytree(pets.folder, tmp_path / "run") / "config.yaml"
    config.write_text(config.read_text().replace("/base", "/gone"))
    with pytest.raises(UsageError, match=r"no longer at .*gone\. Put it back"):
        evaluate(config.parent)


def test_labels_trained_as_answers_get_class_scores(llama, tmp_path):
    rows = [{"text": row["prompt"], "label": row["answer"]} for row in PETS]
    run = train(llama, tmp_path, rows, task="chat", method="full", steps=50, batch_size=8)
    scores = evaluate(run, [*rows[:3], {"text": "3 woof", "label": "cat"}])
    assert scores["tuned"]["accuracy"] == 0.75
    assert scores["tuned"]["confusion"]["cat"] == {"cat": 1, "dog": 1}
    assert scores["base"]["confusion"]["cat"] == {"(other)": 2}


@pytest.mark.parametrize(
    ("family", "rows", "options"),
    [
        ("lfm2", SUMS, {}),
        ("llama", SUMS, {"train_on": "all"}),
        ("llama", SUMS, {"quantize": "4bit"}),
        ("llama", [{"text": row["prompt"]} for row in SUMS], {}),
    ],
    ids=["hybrid", "whole chats", "4-bit", "text"],
)
def test_an_adapter_is_measured_as_it_was_trained(tmp_path, family, rows, options):
    if "quantize" in options:
        pytest.importorskip("bitsandbytes")
    base = tiny.save(tmp_path / "base", family)
    run = train(base, tmp_path / "run", rows, eval=0.05, batch_size=4, **options)
    scores = evaluate(run)
    losses = [scores[model]["loss"] for model in ("base", "tuned")]
    assert losses == pytest.approx([run.eval_losses[0], run.eval_losses[6]], abs=1e-5)
    assert scores["tuned"].get("answers") == (3 if rows is SUMS else None)
