"""Targets under every real chat template that the trl package ships.

The reference is transformers' own `apply_chat_template`, on the tokenizer as it would be saved.
"""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

import tiny
from truetune.data.dialect import split_reasoning
from truetune.data.examples import Chat
from truetune.data.messages import read_messages, read_tools
from truetune.findings import Stopped

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(p.stem for p in FOLDER.glob("*.jinja") if not p.stem.endswith("_training"))
BAR = "|\uff5c"
MARKER = re.compile(
    rf"<[{BAR}][^\s<>'\"{{}}]+>|<[^\s<>'\"{{}}]+[{BAR}]>|</?[a-z_:]{{3,}}>|\[/?[A-Z_]{{4,}}\]|</s>"
)
FUNCTION = {
    "name": "weather",
    "description": "Tells the weather.",
    "parameters": {
        "type": "object",
        "properties": {
            "city": {"type": "string", "description": "Where."},
            "days": {"type": "integer", "description": "How long."},
        },
        "required": ["city"],
    },
}
CALL = {
    "id": "call_4e3412ec4c0840a5a1631bdd",
    "type": "function",
    "function": {"name": "weather", "arguments": '{"city": "Zürich", "days": 31}'},
}


def says(role, content, **more):
    return {"role": role, "content": content, **more}


ONE = {"messages": [says("user", "Ask-1"), says("assistant", "Say-1")]}
SEVERAL = {
    "messages": [
        says("system", "Rule-0"),
        *(says(r, f"{w}-{n}") for n in "234" for r, w in (("user", "Ask"), ("assistant", "Say"))),
    ]
}
REASONED = {
    "messages": [
        says("user", "Ask-1"),
        says("assistant", "Say-1", reasoning_content="Muse-1"),
        says("user", "Ask-2"),
        says("assistant", "<think>\nMuse-2\n</think>\n\nSay-2"),
        says("user", "Ask-3"),
        says("assistant", "Say-3"),
    ]
}
CALLING = {
    "tools": [{"type": "function", "function": FUNCTION}],
    "messages": [
        says("user", "Ask-1"),
        says("assistant", None, tool_calls=[CALL]),
        says("tool", "Result-1", tool_call_id=CALL["id"]),
        says("assistant", "Say-1"),
        says("user", "Ask-2"),
        says("assistant", "Say-2"),
    ],
}


def tokenizer_for(name):
    source = (FOLDER / f"{name}.jinja").read_text()
    tokenizer = tiny.tokenizer(source)
    tokenizer.add_special_tokens({"bos_token": "<BOS>", "eos_token": "<EOS>"})
    tokenizer.add_tokens(sorted(set(MARKER.findall(source))), special_tokens=True)
    return tokenizer


def answers(ready, number):
    """(context, target) for each run of targets in a row's sequences, as ids."""
    for row in ready.whole.take([number]):
        flags = [False, *row.is_target.tolist(), False]
        edges = [at for at in range(len(flags) - 1) if flags[at] != flags[at + 1]]
        for start, end in zip(edges[::2], edges[1::2], strict=True):
            yield row.ids[:start].tolist(), row.ids[start:end].tolist()


def checked_targets(ready, number, row):
    """Each answer's target as text, once its context is shown to be the inference prompt."""
    chat = Chat(list(map(split_reasoning, read_messages(row["messages"]))))
    messages, tools = ready.form.dialect.spell(chat), read_tools(row.get("tools"))
    places = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    targets = []
    for at, (context, target) in zip(places, answers(ready, number), strict=True):
        assert context == ready.tokenizer.apply_chat_template(
            messages[:at], tools=tools, add_generation_prompt=True, return_dict=False
        )
        assert [i in ready.stop_token_ids for i in target] == [False] * (len(target) - 1) + [True]
        text = ready.tokenizer.decode(target)
        assert re.findall(r"[A-Z]\w+-\d", text) == [
            words for words in (chat.messages[at].reasoning, chat.messages[at].content) if words
        ]
        turn = ready.tokenizer.decode(context).rpartition("Ask-")[2] + text
        assert turn.count("<think>") <= turn.count("</think>")
        targets.append(text)
    return targets


def stock_shows(name, word, message, **more):
    """Whether the unchanged template renders the word, in some mode."""
    for thinking in (False, True):
        try:
            text = tokenizer_for(name).apply_chat_template(
                [says("user", "Ask"), message], tokenize=False, enable_thinking=thinking, **more
            )
        except Exception:
            continue
        if word in text:
            return True
    return False


def test_trl_ships_the_templates():
    assert len(NAMES) > 100


@pytest.mark.parametrize("name", NAMES)
def test_each_answer_is_trained_once_after_its_inference_prompt(name, prepared):
    ready = prepared([ONE, SEVERAL, CALLING], tokenizer_for(name))
    assert len(checked_targets(ready, 0, ONE)) == 1
    assert len(checked_targets(ready, 1, SEVERAL)) == 3
    assert "Rule-0" in ready.tokenizer.decode(next(answers(ready, 1))[0])

    if len(ready.whole) == 3:
        call = checked_targets(ready, 2, CALLING)[0]
        assert "Zürich" in call and "31" in call and "weather" in call
        assert "\\" not in call and "'city'" not in call
        assert "Result-1" in ready.tokenizer.decode(list(answers(ready, 2))[1][0])
    else:
        assert {"content-dropped", "template-refused"} & {f.code for f in ready.findings}
        arguments = json.loads(CALL["function"]["arguments"])
        call = CALL | {"function": {"name": "weather", "arguments": arguments}}
        message, tools = says("assistant", "", tool_calls=[call]), CALLING["tools"]
        assert not all(stock_shows(name, w, message, tools=tools) for w in ("Zürich", "Tells the"))

    try:
        ready = prepared([REASONED], tokenizer_for(name))
    except Stopped as stopped:
        assert "enable_thinking=false" in stopped.findings[0].fix
        assert not stock_shows(name, "Muse", says("assistant", "Say", reasoning_content="Muse"))
    else:
        assert len(checked_targets(ready, 0, REASONED)) == 3


@pytest.mark.parametrize("name", NAMES)
def test_answers_are_found_in_text_that_has_the_template_applied(name, prepared, trained):
    tokenizer = tokenizer_for(name)
    form = prepared([ONE], tokenizer).form
    messages = form.dialect.spell(Chat(read_messages(SEVERAL["messages"])))
    text = tokenizer.apply_chat_template(messages, tokenize=False)
    ready = prepared([{"text": text}], tokenizer_for(name))
    targets = trained(ready)
    assert [re.findall(r"[A-Z]\w+-\d", t) for t in targets] == [["Say-2"], ["Say-3"], ["Say-4"]]
    assert all(target.endswith(form.marks.stops) for target in targets)


@pytest.mark.parametrize(
    ("name", "row", "expected"),
    [
        ("phi3", ONE, ["Say-1<|end|>"]),
        ("glm4moe", ONE, ["\nSay-1<|user|>"]),
        ("qwen3", ONE, ["Say-1<|im_end|>"]),
        ("gptoss", ONE, ["<|channel|>final<|message|>Say-1<|return|>"]),
        ("qwen3_thinking_2507", ONE, ["\n</think>\n\nSay-1<|im_end|>"]),
        (
            "qwen3",
            REASONED,
            [
                "<think>\nMuse-1\n</think>\n\nSay-1<|im_end|>",
                "<think>\nMuse-2\n</think>\n\nSay-2<|im_end|>",
                "<think>\n\n</think>\n\nSay-3<|im_end|>",
            ],
        ),
        (
            "llama3_1",
            CALLING,
            [
                '{"name": "weather", "parameters": {"city": "Zürich", "days": 31}}<|eot_id|>',
                "Say-1<|eot_id|>",
                "Say-2<|eot_id|>",
            ],
        ),
    ],
)
def test_targets_are_spelled_as_the_model_writes_them(name, row, expected, prepared, trained):
    assert trained(prepared([row], tokenizer_for(name))) == expected


@pytest.mark.parametrize("name", ["mistral_7b_v0_3", "gemma4", "gptoss", "glm4_7", "qwen2_5"])
def test_answers_after_a_tools_result_are_found_in_templated_text(name, prepared, trained):
    ready = prepared([CALLING], tokenizer_for(name))
    messages = ready.form.dialect.spell(Chat(read_messages(CALLING["messages"])))
    text = ready.tokenizer.apply_chat_template(messages, tools=CALLING["tools"], tokenize=False)
    targets = trained(prepared([{"text": text}], tokenizer_for(name)))
    assert [re.findall(r"\w+-\d|Zürich", t) for t in targets] == [["Zürich"], ["Say-1"], ["Say-2"]]


def test_parallel_calls_that_the_template_would_lose_are_refused(prepared):
    other = CALL | {"id": "b", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    row = CALLING | {
        "messages": [says("user", "Ask"), says("assistant", "", tool_calls=[CALL, other])]
    }
    with pytest.raises(Stopped, match="content-dropped"):
        prepared([row], tokenizer_for("gptoss"))
    assert not prepared([row], tokenizer_for("qwen2_5")).findings
