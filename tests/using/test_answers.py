"""Reading and marking answers, under real chat templates."""

from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
from truetune.data import answers
from truetune.data.answers import AnswerReader
from truetune.data.examples import Call, Message
from truetune.data.template import find_template, with_arguments
from truetune.data.turns import ChatFormat
from truetune.data.vocabulary import Vocabulary
from truetune.training.using.scores import Marker, class_scores

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = ["plain", "qwen2_5", "qwen3", "qwen3_6", "llama3_1", "gptoss", "glm5", "olmo3_instruct"]
ZURICH = Call("weather", {"city": "Zürich", "days": 3})
PLAIN = AnswerReader(None)


def form_of(name, thinks=False):
    tokenizer = tiny.tokenizer(None)
    vocabulary = Vocabulary(tokenizer, len(tokenizer), 8192)
    source = find_template(
        name if name == "plain" else f"{FOLDER / name}.jinja", "", vocabulary, False
    )[0]
    return ChatFormat(with_arguments(source, tokenizer, {}, thinks), vocabulary)


def written(form, content="", reasoning="", calls=()):
    return answers.written(form, Message("assistant", content, reasoning, calls))


@pytest.mark.parametrize("name", NAMES)
def test_tool_calls_are_marked_by_name_and_by_arguments(name):
    form = form_of(name)
    said = [
        written(form, calls=(ZURICH,)),
        written(form, calls=(Call("weather", {"days": 3, "city": "Zürich"}),)),
        written(form, calls=(Call("weather", {"city": "Zürich", "days": 31}),)),
        written(form, calls=(Call("whether", ZURICH.arguments),)),
        written(form, "It is the weather in Zürich."),
    ]
    marker = Marker([said[0]] * 5 + [said[-1]], AnswerReader(form), [], None)
    scores = marker.scores([*said, said[-1]], [True] * 6)
    assert scores["tool_answers"] == 5
    assert (scores["tool_name_accuracy"], scores["tool_argument_accuracy"]) == (0.6, 0.4)


@pytest.mark.parametrize("name", ["plain", "qwen3", "qwen3_6", "glm4moe", "lfm2_v2"])
def test_calls_in_parallel_match_in_any_order(name):
    form, other = form_of(name), Call("find", {"name": "x"})
    calls = AnswerReader(form).calls
    both = calls(written(form, calls=(ZURICH, other)))
    assert [name for name, _ in both] == ["find", "weather"]
    assert both == calls(written(form, calls=(other, ZURICH)))


@pytest.mark.parametrize("name", ["plain", "qwen3", "qwen3_6", "gptoss", "glm4moe"])
def test_reasoning_is_parted_from_what_is_said(name):
    form = form_of(name, thinks=True)
    split = AnswerReader(form).split
    assert split(written(form, "Four.", "Two and two.")) == ("Two and two.", "Four.")
    assert split(written(form, "Four.")) == ("", "Four.")


def test_an_answer_that_never_stopped_is_no_exact_match():
    marker = Marker(["a", "a"], PLAIN, [], None)
    assert marker.scores([" a\n", "a"], [True, False])["exact_match"] == 0.5


def test_a_pattern_takes_the_last_match():
    marker = Marker(["2 + 3\n#### 5"] * 2, PLAIN, [], r"-?\d+")
    assert marker.scores(["Not 4 but 5.", "5, or 6"], [True, True])["exact_match"] == 0.5


@given(st.text("ab <", max_size=4), st.text("ab <", max_size=4), st.sampled_from([[], ["a", "ab"]]))
def test_giving_up_early_never_changes_a_score(true, said, labels):
    marker = Marker([true], PLAIN, labels, None)
    for end in range(len(said) + 1):
        if marker.is_lost(0, said[:end]):
            assert marker.scores([said[:end]], [False]) == marker.scores([said], [True])


def test_class_scores():
    scores = class_scores([("a", "a"), ("a", "b"), ("b", "b"), ("b", None), ("b", "c")])
    assert scores["accuracy"] == 0.4
    assert scores["macro_f1"] == pytest.approx((2 / 3 + 2 / 5 + 0) / 3)
    assert scores["confusion"] == {"a": {"a": 1, "b": 1}, "b": {"b": 1, "(other)": 1, "c": 1}}
