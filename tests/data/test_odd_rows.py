"""Whatever a row holds, it is trained or refused with a message: there is no traceback."""

from contextlib import suppress

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tiny
from truetune.findings import TruetuneError
from truetune.training.data_proof import describe, prove_data

NAMES = (
    "messages prompt answer answers text label system tools history input_ids labels role content "
    "type name function arguments tool_calls parts weight qas tool_result input_schema"
)
KEYS = st.sampled_from(NAMES.split())
WORDS = st.sampled_from(["", " ", "user", "assistant", "tool", "text", "[1]", "{}", "<|im_end|>"])
LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | WORDS | st.text(max_size=3)
VALUES = st.recursive(
    LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner), max_leaves=6
)
FIELDS = st.dictionaries(KEYS, VALUES, max_size=2)
MESSAGES = st.lists(
    st.builds(
        lambda role, more: {"role": role, "content": "a"} | more,
        st.sampled_from(["system", "user", "assistant", "tool"]),
        FIELDS,
    ),
    max_size=4,
)
SOUND = st.sampled_from([{"prompt": "a", "answer": "b"}, {"text": "a"}, {"input_ids": [5, 6]}])
ROWS = VALUES | st.builds(
    lambda row, more: row | more, SOUND | st.fixed_dictionaries({"messages": MESSAGES}), FIELDS
)
TOKENIZER = tiny.tokenizer()


@settings(max_examples=200, suppress_health_check=list(HealthCheck))
@given(rows=st.lists(ROWS, max_size=2), bad_rows=st.sampled_from(["stop", "drop"]))
def test_any_rows_are_trained_or_refused(rows, bad_rows, prepared):
    with suppress(TruetuneError):
        ready = prepared(rows, TOKENIZER, bad_rows=bad_rows, chat_template="plain")
        prove_data(ready)
        assert describe(ready)["targets"] > 0
        assert all(len(row.labels) == len(row.input_ids) for row in ready.shown())
