"""Time truetune beside TRL and Unsloth, on the same rows in the same steps.

The figure is tokens of the rows per second, after a warm-up, with batch building and the
optimiser included. `trl` and `unsloth` keep their default checkpointing; `-best` turns it off.
"""

import argparse
import json
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import table, workloads
from benchmarks.job import SEED, Job, Workload
from benchmarks.shapes import SHAPES
from truetune.data.order import step_indices

ROOT = Path(__file__).resolve().parents[1]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOOLS = ["truetune", "unsloth-best", "unsloth", "trl-best", "trl"]
DEFAULTS = {
    "cuda": {
        "tools": ["truetune", "unsloth-best", "unsloth", "trl"],
        "workloads": list(workloads.BATCH_SIZES),
        "model": "llama-3b",
    },
    "cpu": {
        "tools": ["truetune", "trl-best"],
        "workloads": ["intent", "math"],
        "model": SMOL,
        "warmup": 1,
        "steps": 2,
    },
}


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    add = parser.add_argument
    add("--device", choices=list(DEFAULTS), help="default: cuda if there is one")
    add("--tools", nargs="+", choices=TOOLS, help="default: truetune and the device's peers")
    add("--workloads", nargs="+", choices=list(workloads.BATCH_SIZES), help="CPU: intent math")
    add("--model", help=f"a folder, a Hub name, or random weights shaped as {', '.join(SHAPES)}")
    add("--method", choices=["lora", "full"], default="lora")
    add("--warmup", type=positive, help="steps before the timing; GPU: one pass, CPU: 1")
    add("--steps", type=positive, help="steps timed; GPU: one pass, CPU: 2")
    add("--max-memory", metavar="SIZE", help="truetune's limit, such as 12GiB")
    add("--micro-batch", type=int, choices=[1, 2, 4, 8, 16, 32], help="the peers'; default: best")
    add("--data", type=Path, default=ROOT.parent / "shared" / "data", help="the data's folder")
    add("--tokenizer", default=SMOL, help="a folder or a Hub name; it must have ChatML's tokens")
    add("--models", type=Path, default=Path("runs/shapes"), help="where random models are kept")
    add("--unsloth-python", type=Path, help="the interpreter of Unsloth's own environment")
    add("--peer-path", type=Path, help="a folder of packages that only the peers see")
    add("--json", type=Path, default=Path("runs/speed.json"), help="results; a .log lies beside")
    args = parser.parse_args(argv)
    if args.device is None:
        import torch

        args.device = "cuda" if torch.cuda.is_available() else "cpu"
    for name, value in DEFAULTS[args.device].items():
        setattr(args, name, getattr(args, name) or value)
    return args


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def plan(args: argparse.Namespace) -> Iterator[Workload]:
    tokenizer = workloads.load_tokenizer(args.tokenizer)
    for name in args.workloads:
        rows, batch_size = workloads.build(name, args.data, tokenizer), workloads.BATCH_SIZES[name]
        one_pass = len(rows) // batch_size
        warmup = args.warmup or one_pass
        order = step_indices(len(rows), batch_size, SEED, warmup + (args.steps or one_pass))
        yield Workload(name, rows, [step.tolist() for step in order], warmup)


def locate_model(args: argparse.Namespace) -> str:
    if args.model not in SHAPES:
        return str(Path(args.model).resolve()) if Path(args.model).is_dir() else args.model
    folder = (args.models / args.model).resolve()
    if not folder.is_dir():
        print(f"Making {folder}", file=sys.stderr)
        command = ["-m", "benchmarks.shapes", args.model, args.tokenizer, args.device, folder]
        subprocess.run([sys.executable, *command], env=environment(), check=True)
    return str(folder)


def environment(extra_path: Path | None = None) -> dict[str, str]:
    paths = [ROOT, extra_path, *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(str(Path(path).resolve()) for path in paths if path),
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "UNSLOTH_DISABLE_STATISTICS": "1",
    }


def run_tool(tool: str, job: Job, args: argparse.Namespace, log: Path) -> Iterator[table.Result]:
    """A result for each workload, even if the tool's process dies."""
    python = args.unsloth_python if tool.startswith("unsloth") else None
    missing = [workload.name for workload in job.workloads]
    with tempfile.TemporaryDirectory() as scratch, log.open("a", encoding="utf-8") as errors:
        print(f"==== {tool}", file=errors, flush=True)
        Path(scratch, "job.pickle").write_bytes(pickle.dumps(job))
        with subprocess.Popen(
            [
                Path(python or sys.executable).absolute(),
                "-m",
                "benchmarks.worker",
                tool,
                "job.pickle",
            ],
            cwd=scratch,  # the peers leave files where they run
            env=environment(None if tool == "truetune" else args.peer_path),
            stdout=subprocess.PIPE,
            stderr=errors,
        ) as worker:
            for text in worker.stdout:
                result = json.loads(text)
                missing.remove(result["workload"])
                yield {"tool": tool, **result}
    last_words = log.read_text(encoding="utf-8", errors="replace").strip().splitlines()[-1]
    for name in missing:
        yield {"tool": tool, "workload": name, "error": f"exit {worker.returncode}: {last_words}"}


def main(argv: list[str] | None = None) -> int:
    args = parse(argv)
    if args.unsloth_python and not args.unsloth_python.is_file():
        sys.exit(f"There is no --unsloth-python {args.unsloth_python}.")
    try:
        planned = list(plan(args))
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot build the workloads: {error}. See --data and --tokenizer.")
    model = locate_model(args)
    job = Job(model, args.device, args.method, args.max_memory, args.micro_batch, planned)
    setup = {name: getattr(args, name) for name in ("model", "method", "max_memory", "tools")}
    setup["workloads"] = {
        w.name: {"warmup": w.warmup, "step_tokens": w.step_tokens} for w in planned
    }
    log = args.json.with_suffix(".log")
    log.parent.mkdir(parents=True, exist_ok=True)
    log.write_text("")
    print(f"The tools' own output is in {log}", file=sys.stderr)
    results = []
    for tool in args.tools:
        for result in run_tool(tool, job, args, log):
            results.append(result)
            print(table.line(result), file=sys.stderr)
            args.json.write_text(json.dumps({**setup, "results": results}, indent=1) + "\n")
    print(table.markdown(setup, results))
    return int(any("error" in result for result in results))


if __name__ == "__main__":
    sys.exit(main())
