"""Time `predict` and `eval` on the `intent` workload, and `chat`, beside transformers' `generate`.

Both sides start from a run's folder and chat rows. The peer merges the adapter into the base, and
its figure is that of its best batch size. For `eval` it also answers with the base model, as
truetune does, but measures no losses.
"""

import argparse
import json
import random
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from timeit import repeat
from typing import Any, TypeVar

from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

import truetune
from benchmarks import workloads
from benchmarks.tools import ROOT, SMOL, positive
from truetune.engine.machine import DTYPES
from truetune.progress import Observer

Chat = list[dict[str, str]]
Result = TypeVar("Result")
CAP = 16
STORY = [
    {"role": "system", "content": "You are a storyteller."},
    {"role": "user", "content": "Write a long story about a dragon."},
]
STORY_CAP = 64
TRAINING_STEPS, BATCH_SIZE = 8, 16


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.predict", description=__doc__)
    add = parser.add_argument
    add("--model", default=SMOL, help="it is trained for a few steps, so that its answers stop")
    add("--run", type=Path, help="where that run is kept; one that is there is used again")
    add("--rows", type=positive, default=36)
    add("--batch-sizes", type=positive, nargs="+", default=[6, 36], help="the peer's")
    add("--precision", choices=["fp32", "bf16"], default="fp32", help="of both")
    add("--data", type=Path, default=ROOT.parent / "shared" / "data", help="the data's folder")
    return parser.parse_args(argv)


def ours(run: Path, precision: str, chats: list[Chat]) -> list[str]:
    tuned = truetune.load(run, observer=Observer(), device="cpu", precision=precision)
    return [row["answer"] for row in tuned.predict(chats, max_new_tokens=CAP)]


def our_scores(run: Path, precision: str, chats: list[Chat]) -> dict[str, Any]:
    settings = {"observer": Observer(), "device": "cpu", "precision": precision}
    return truetune.evaluate(run, chats, max_new_tokens=CAP, **settings)


def merged(run: Path, precision: str) -> Any:
    model = AutoPeftModelForCausalLM.from_pretrained(run / "model", dtype=DTYPES[precision])
    return model.merge_and_unload()


def chat_speeds(run: Path, precision: str) -> tuple[float, float]:
    """Our tokens a second and the peer's, in the best of three answers, with both loaded."""
    tuned = truetune.load(run, observer=Observer(), device="cpu", precision=precision)
    inputs = tuned.tokenizer.apply_chat_template(
        STORY, add_generation_prompt=True, return_tensors="pt"
    )
    chat = partial(tuned.chat, STORY, max_new_tokens=STORY_CAP)
    count = max(1, len(tuned.tokenizer.encode(chat(), add_special_tokens=False)))
    lengths = {"min_new_tokens": count, "max_new_tokens": count}
    generate = partial(merged(run, precision).generate, **inputs, **lengths, do_sample=False)
    forget = partial(tuned.chat, "Hi", max_new_tokens=1)  # or the story's prompt would be cached
    own, peer = (count / min(repeat(work, forget, number=1, repeat=3)) for work in (chat, generate))
    return own, peer


def stock(run: Path, load: Callable[[], Any], chats: list[Chat], batch_size: int) -> list[str]:
    folder, model = run / "model", load()
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    stops = json.loads((folder / "generation_config.json").read_bytes())["eos_token_id"]
    answers = []
    for at in range(0, len(chats), batch_size):
        inputs = tokenizer.apply_chat_template(
            chats[at : at + batch_size],
            add_generation_prompt=True,
            padding=True,
            return_tensors="pt",
        )
        whole = model.generate(**inputs, do_sample=False, max_new_tokens=CAP, eos_token_id=stops)
        said = whole[:, inputs["input_ids"].shape[1] :]
        answers += [text.strip() for text in tokenizer.batch_decode(said, skip_special_tokens=True)]
    return answers


def timed(name: str, work: Callable[[], Result]) -> tuple[float, Result]:
    began = time.perf_counter()
    result = work()
    seconds = time.perf_counter() - began
    print(f"{name}: {seconds:.1f} s", flush=True)
    return seconds, result


def main(argv: list[str] | None = None) -> dict[str, Any]:
    args = parse(argv)
    trained = TRAINING_STEPS * BATCH_SIZE
    turns = random.Random(0).sample(workloads.intent_chats(args.data), trained + args.rows)
    chats = [[{"role": role, "content": text} for role, text in chat] for chat in turns]
    prompts = [chat[:-1] for chat in chats[trained:]]
    with tempfile.TemporaryDirectory() as scratch:
        run = args.run or Path(scratch, "run")
        if not run.exists():
            settings = {"steps": TRAINING_STEPS, "batch_size": BATCH_SIZE, "eval": "none"}
            truetune.train(args.model, chats[:trained], out=run, device="cpu", **settings)
        ours(run, args.precision, prompts[:1])  # both sides' imports and files are then warm
        predicting, answers = timed("predict", partial(ours, run, args.precision, prompts))
        evaluating, scores = timed(
            "eval", partial(our_scores, run, args.precision, chats[trained:])
        )
        peer = partial(stock, run, partial(merged, run, args.precision), prompts)
        tuned, expected, size = min(
            (*timed(f"generate, batches of {size}", partial(peer, size)), size)
            for size in args.batch_sizes
        )
        load = partial(
            AutoModelForCausalLM.from_pretrained, args.model, dtype=DTYPES[args.precision]
        )
        base, _ = timed("generate, with the base model", partial(stock, run, load, prompts, size))
        print("chat: {:.1f} tokens/s, generate {:.1f}".format(*chat_speeds(run, args.precision)))
    same = sum(a == b for a, b in zip(answers, expected, strict=True))
    right = sum(a == chat[-1]["content"] for a, chat in zip(expected, chats[trained:], strict=True))
    matches = scores["tuned"]["exact_match"], right / args.rows
    print(f"predict: {tuned / predicting:.1f}x; {same} of {args.rows} answers are the same")
    print(
        "eval: {:.1f}x; exact match {:.0%} and {:.0%}".format((tuned + base) / evaluating, *matches)
    )
    return {"same": same, "matches": matches}


if __name__ == "__main__":
    main()
