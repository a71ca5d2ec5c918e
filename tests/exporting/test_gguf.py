"""GGUF files, read by the gguf package and, where it is installed, run by llama.cpp."""

import json
import shlex
import shutil
import subprocess

import gguf
import numpy as np
import pytest
import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    LlamaTokenizer,
    PreTrainedTokenizerFast,
)
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

import tiny
import truetune
from export_kit import export, logits, quick_run, save_base
from training_kit import SUMS, chosen, codes
from truetune.exporting.gguf_tokenizer import SPLITTERS

needs_llama_cpp = pytest.mark.skipif(
    not shutil.which("llama-quantize"), reason="llama.cpp is not on PATH"
)
TEXT = "It's 12345 plus 6, isn't it?\n\n  Yes: élève, 你好, camelCase and a/b.  "
SHAPE = {"vocab_size": 384, "hidden_size": 64, "intermediate_size": 96}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
PATTERNS = {name: steps[0] for steps, name in SPLITTERS.items()} | {"qwen2": PRETOKENIZE_REGEX}


def learned(splitter, alphabet):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = splitter, decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=len(alphabet) + 100,
        special_tokens=tiny.SPECIAL,
        initial_alphabet=alphabet,
        show_progress=False,
    )
    backend.train_from_iterator([TEXT, *(" ".join(row.values()) for row in SUMS[:4])], trainer)
    return backend


def byte_pairs(pattern):
    splitter = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend = learned(splitter, pre_tokenizers.ByteLevel.alphabet())
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", chat_template=tiny.CHATML
    )


def sentence_pieces(template=tiny.CHATML):
    model = json.loads(learned(pre_tokenizers.Metaspace(), []).to_str())["model"]
    pieces = [*model["vocab"], *(f"<0x{byte:02X}>" for byte in range(256))]
    return LlamaTokenizer(
        vocab={piece: number for number, piece in enumerate(pieces)},
        merges=list(map(tuple, model["merges"])),
        unk_token="<|endoftext|>",
        bos_token="<|im_start|>",
        eos_token="<|im_end|>",
        add_bos_token=True,
        chat_template=template,
    )


def field(file, name):
    return gguf.GGUFReader(file).fields[name].contents()


def llama_cpp(program, *args):
    command = [program, *map(str, args)]
    return subprocess.run(
        command, capture_output=True, check=True, stdin=subprocess.DEVNULL, timeout=60
    ).stdout.decode(errors="replace")


@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "splitter", "changes"),
    [
        ("llama", "llama-bpe", {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True}),
        ("llama", None, {"attention_bias": True, "mlp_bias": True}),
        ("mistral", "tekken", {"sliding_window": None, "head_dim": 32}),
        ("qwen2", "qwen2", {"rope_parameters": YARN}),
        ("qwen3", "qwen2", {"head_dim": 32}),
    ],
)
def test_llama_cpp_gives_the_trained_tokens_and_logits(tmp_path, family, splitter, changes):
    tokenizer = byte_pairs(PATTERNS[splitter]) if splitter else sentence_pieces()
    base = save_base(tmp_path / "base", family, tokenizer=tokenizer, **SHAPE | changes)
    run = quick_run(base, tmp_path / "run")
    done = export(run, tmp_path / "model.gguf", dtype="f32")
    assert "llama.cpp splits a sample text into the same tokens" in done.proofs
    prompt = f"user\n{TEXT}\nassistant\nIt is"  # the export has tried special tokens
    ids = AutoTokenizer.from_pretrained(run.model_dir)(prompt)["input_ids"]
    if not splitter:  # only a stretch that follows a special token is as in a chat
        ids = tokenizer("<|im_start|>" + prompt, add_special_tokens=False)["input_ids"]
    exact = "--threads", 1, "-ctk", "f32", "-ctv", "f32", "-fa", "off"
    dumps = "--save-logits", "--logits-output-dir", tmp_path / "dump"
    llama_cpp("llama-debug", "-m", done.path, "-p", prompt, *exact, *dumps)
    dumped = tmp_path / "dump" / "llamacpp-model"
    assert np.fromfile(f"{dumped}-tokens.bin", np.int32).tolist() == ids
    expected = logits(run.model_dir, torch.tensor([ids]))[0, -1]
    np.testing.assert_allclose(np.fromfile(f"{dumped}.bin", np.float32), expected, atol=1e-4)


@needs_llama_cpp
def test_a_chat_that_opens_with_plain_text_keeps_its_leading_space(tmp_path):
    tokenizer = sentence_pieces(tiny.CHATML.replace("<|im_start|>", "It is "))
    run = quick_run(save_base(tmp_path / "base", tokenizer=tokenizer, **SHAPE), tmp_path / "run")
    done = export(run, tmp_path / "model.gguf")
    assert "llama.cpp splits a sample text into the same tokens" in done.proofs
    assert field(done.path, "tokenizer.chat_template").startswith("{{ ' ' }}")
    assert not field(done.path, "tokenizer.ggml.add_bos_token")


@needs_llama_cpp
def test_llama_cpp_gives_the_merged_models_greedy_answer_and_stops(llama, tmp_path):
    rows = [{"prompt": "Colour?", "answer": "Red."}, {"prompt": "Number?", "answer": "Six."}]
    run = quick_run(llama, tmp_path / "run", rows, method="full", steps=30)
    merged = export(run, tmp_path / "merged").path
    tokenizer = AutoTokenizer.from_pretrained(merged)
    prompt = "<|im_start|>user\nNumber?<|im_end|>\n<|im_start|>assistant\n"
    inputs = tokenizer(prompt, return_tensors="pt")
    output = AutoModelForCausalLM.from_pretrained(merged).generate(**inputs, max_new_tokens=20)
    assert tokenizer.decode(output[0]) == prompt + "Six.<|im_end|>"
    for dtype in ("f16", "q8_0"):
        file = export(run, tmp_path / f"{dtype}.gguf", dtype=dtype).path
        answer = llama_cpp("llama-simple", "-m", file, "-n", 20, prompt)  # it is greedy
        assert answer.rstrip() == prompt + "Six."


@needs_llama_cpp
def test_q4_k_m_is_made_by_llama_quantize_and_its_cost_is_said(tmp_path):
    base = save_base(tmp_path / "base", hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    run = quick_run(base, tmp_path / "run", lr=1e-4)
    done = export(run, tmp_path / "out", format="gguf", dtype="Q4_K_M")
    assert "Q4_K" in {tensor.tensor_type.name for tensor in gguf.GGUFReader(done.path).tensors}
    assert {file.name for file in done.path.parent.iterdir()} == {
        "out.gguf",
        "Modelfile",
        "README.md",
    }
    assert codes(done) == [("export-lossy", "warning")]


def test_q4_k_m_is_refused_without_llama_quantize(run, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(truetune.UsageError, match=r"llama-quantize.*--dtype q8_0"):
        export(run, tmp_path / "model.gguf", dtype="q4_k_m")


def test_transformers_reads_the_file_back_as_the_trained_model(run, tmp_path):
    done = export(run, tmp_path / "model.gguf")
    model = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="model.gguf", dtype="float32")
    ids = torch.arange(40, 70)[None]
    torch.testing.assert_close(model(ids).logits, logits(run.model_dir, ids), atol=0.01, rtol=0)
    assert done.dtype == "f16"
    assert field(done.path, "tokenizer.chat_template").endswith(tiny.CHATML)
    assert field(done.path, "tokenizer.ggml.eos_token_id") == 2
    assert len(field(done.path, "tokenizer.ggml.tokens")) == tiny.VOCAB


def test_q8_0_leaves_vectors_and_rows_of_odd_length_as_floats(run, tmp_path):
    done = export(run, tmp_path / "model.gguf", dtype="q8_0")
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(done.path).tensors}
    names = "attn_q", "ffn_down", "attn_norm"
    assert [types[f"blk.0.{name}.weight"] for name in names] == ["Q8_0", "F16", "F32"]
    assert 0 < done.comparison.share < 0.1


def test_an_update_that_f16_would_lose_is_kept_in_f32(llama, tmp_path):
    run = quick_run(llama, tmp_path / "run", lr=1e-5)
    assert export(run, tmp_path / "model.gguf").dtype == "f32"


def test_the_context_ends_where_a_sliding_window_would_begin_to_matter(tmp_path):
    base = save_base(tmp_path / "base", "mistral", sliding_window=512)
    done = export(quick_run(base, tmp_path / "run"), tmp_path / "model.gguf")
    assert field(done.path, "llama.context_length") == chosen(done, "context") == 512
    assert "PARAMETER num_ctx 512\n" in (tmp_path / "model.Modelfile").read_text()


@pytest.mark.parametrize(
    ("family", "pattern", "cause"),
    [("olmo2", r"\w+", "olmo2 family"), ("llama", r"\w+", "splitting")],
)
def test_other_models_get_llama_cpps_own_command(tmp_path, family, pattern, cause):
    base = save_base(tmp_path / "base", family, tokenizer=byte_pairs(pattern), **SHAPE)
    run, out = quick_run(base, tmp_path / "my run"), tmp_path / "a b.gguf"
    with pytest.raises(truetune.UsageError, match=cause) as refusal:
        export(run, out, dtype="q8_0")
    first, *_, last = map(shlex.split, str(refusal.value).splitlines()[1:])
    merged = str(tmp_path / "a b.merged")
    assert first == ["truetune", "export", str(run.folder), "--format", "merged", "--out", merged]
    assert last[1:] == ["convert_hf_to_gguf.py", merged, "--outfile", str(out), "--outtype", "q8_0"]
