"""Times reading, tokenising and checking a file of chats, beside TRL preparing the same file.

    python benchmarks/prepare_data.py --rows 1000000

Each tool runs in a process of its own with an empty cache, and is timed after its imports.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = {"user": 61, "assistant": 92}
"""With punctuation and the template, about 200 tokens."""


def write_chats(path: Path, rows: int, model: str) -> None:
    """Sentences of the tokenizer's own words, drawn by Zipf's law. No two rows are alike."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    pieces = tokenizer.batch_decode([[i] for i in range(len(tokenizer))])
    words = np.array([p[1:] for p in pieces if p[:1] == " " and p[1:].isalpha()], object)
    weights = 1 / np.arange(1, len(words) + 1)
    random = np.random.default_rng(0)
    with path.open("w", encoding="utf-8") as file:
        for start in range(0, rows, 10_000):
            shape = (min(10_000, rows - start), sum(WORDS.values()))
            drawn = random.choice(words, shape, p=weights / weights.sum())
            drawn[:, 9::10] += "."
            for row in drawn.tolist():
                texts = (" ".join(row[: WORDS["user"]]), " ".join(row[WORDS["user"] :]))
                messages = [{"role": r, "content": t} for r, t in zip(WORDS, texts, strict=True)]
                file.write(json.dumps({"messages": messages}) + "\n")


def time_truetune(path: str, model: str) -> dict:
    from transformers import AutoConfig, AutoTokenizer  # noqa: F401

    from truetune.data.prepare import prepare
    from truetune.options import Options
    from truetune.training.data_proof import describe, prove_data

    began = time.perf_counter()
    prepared = prepare(model, path, Options())
    prove_data(prepared)
    describe(prepared)
    return {"seconds": time.perf_counter() - began, "tokens": prepared.whole.tokens}


def time_trl(path: str, model: str, processes: int) -> dict:
    """With its default of training on every token, which spares it the search for answers."""
    from datasets import load_dataset
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    small = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model, num_hidden_layers=1))
    settings = SFTConfig(
        str(Path(path).parent / "trl"),
        use_cpu=True,
        bf16=False,
        report_to="none",
        dataset_num_proc=processes if processes > 1 else None,
    )
    began = time.perf_counter()
    rows = load_dataset("json", data_files=path, split="train")
    tokenizer = AutoTokenizer.from_pretrained(model)
    SFTTrainer(small, settings, train_dataset=rows, processing_class=tokenizer)
    return {"seconds": time.perf_counter() - began}


def measure(tool: str, path: Path, cache: Path, model: str) -> dict:
    command = [sys.executable, __file__, "--model", model, "--child", tool, str(path)]
    caches = {"TRUETUNE_CACHE": str(cache), "HF_DATASETS_CACHE": str(cache)}
    done = subprocess.run(command, env=os.environ | caches, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-2000:])
    return json.loads(done.stdout.splitlines()[-1])


def child(tool: str, path: str, model: str) -> None:
    name, _, processes = tool.partition(":")
    result = time_trl(path, model, int(processes)) if name == "trl" else time_truetune(path, model)
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    print(json.dumps(result | {"GiB": peak / 2**30}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument(
        "--trl-processes",
        type=int,
        nargs="*",
        default=sorted({1, os.cpu_count() or 1}),
        help="the values of dataset_num_proc to try; the best counts",
    )
    parser.add_argument("--trl-rows", type=int, help="time TRL on fewer rows, and compare there")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        child(*args.child, args.model)
        return

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def run(label: str, tool: str, rows: int, cache: str) -> float:
            if not (path := folder / f"{rows}.jsonl").exists():
                write_chats(path, rows, args.model)
            result = measure(tool, path, folder / cache, args.model)
            line = f"{label:<22}{rows:>10,} rows {result['seconds']:8.1f} s"
            if "tokens" in result:
                line += f" {result['GiB']:6.2f} GiB {result['tokens'] / rows:6.0f} tokens a row"
            print(line, flush=True)
            return result["seconds"]

        sizes = sorted({args.rows // 10, args.rows, args.trl_rows or args.rows})
        ours = {rows: run("truetune", "truetune", rows, "ours") for rows in sizes}
        run("truetune, cached", "truetune", args.rows, "ours")
        print(f"Ten times the rows: {ours[args.rows] / ours[args.rows // 10]:.1f} times the time")
        rows = args.trl_rows or args.rows
        theirs = [
            run(f"TRL, {n} processes", f"trl:{n}", rows, f"trl{n}") for n in args.trl_processes
        ]
        if theirs:
            print(f"Beside TRL at its best: {min(theirs) / ours[rows]:.2f} times as fast")


if __name__ == "__main__":
    main()
