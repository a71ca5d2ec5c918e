"""Time truetune's own step, with one optimisation added at a time.

The figure is tokens of the rows per second in the median step, without the optimiser.
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from statistics import median

import numpy as np
import torch

from benchmarks import table, tools, workloads
from truetune.data.rows import Row
from truetune.engine import cpu_attention, flash, loading, memory, trainable
from truetune.engine.fast import Accelerators, FastPath
from truetune.engine.folding import Folding
from truetune.engine.heap import reused
from truetune.engine.machine import Machine
from truetune.engine.paths import Path, Workload
from truetune.engine.plain import PlainPath
from truetune.engine.shortcuts import shortcut
from truetune.engine.subject import Needs, load_subject
from truetune.engine.survey import Survey
from truetune.options import Options

DEFAULTS = {
    "cuda": {"workloads": workloads.HEADLINE, "steps": 4, "share": 1},
    "cpu": {"workloads": ["intent", "math", "long"], "steps": 3, "share": 0.25},
}
USABLE_SHARE = 0.8
KERNELS_SHOWN = 20
Rung = tuple[str, Callable[[Workload], Path]]


def ladder(model: torch.nn.Module, found: Survey, machine: Machine) -> Iterator[Rung]:
    using = Accelerators()

    def adding(name: str, **more: object) -> Rung:
        nonlocal using
        using = replace(using, **more)
        return f"+ {name}", lambda _: FastPath(model, found, machine, using)

    def with_shortcut(workload: Workload) -> Path:
        suited = shortcut(workload, found, machine)
        return FastPath(model, found, machine, replace(using, shortcut=suited))

    yield "the plain path", lambda _: PlainPath(model, found, machine)
    yield adding("the tree by SDPA, and the chunked head")
    plain = found.attention_is_plain
    if plain and flash.supports(machine.device, machine.dtype, max(found.head_dims)):
        yield adding("flash attention", flash=True)
    if plain and cpu_attention.supports(machine.device):
        yield adding("attention by oneDNN", onednn=True)
    yield adding("folded LoRA", folding=Folding(model, found.groups))
    if using.flash:
        yield adding("compiled layers", compiled=True)
        yield adding("CUDA graphs", graphed=True)
        yield "+ the shortcut that suits the rows, if any", with_shortcut


def plan(name: str, args: argparse.Namespace) -> Workload:
    built = workloads.build(name, args.data, workloads.load_tokenizer(args.tokenizer))
    rows = [
        Row(np.array(row["input_ids"], np.int32), np.array(row["labels"]) != workloads.IGNORED)
        for row in built
    ]
    size = max(1, int(args.share * workloads.BATCH_SIZES[name]))
    steps = [rows[at : at + size] for at in range(0, args.steps * size, size)]
    return Workload(steps, len(steps), max(len(row.ids) for step in steps for row in step))


def measure(path: Path, workload: Workload, budget: int) -> tuple[float, float]:
    """Tokens a second, and the last step's loss."""
    weights = list(path.model.parameters())
    path.prepare(workload, budget, memory.bytes_of(weights))
    weight, speeds = torch.full((), 1e-3, device=path.machine.device), []
    path.losses(workload.steps[0][:1], weight)
    for rows in workload.steps:
        began = time.perf_counter()
        loss = float(path.losses(rows, weight).values.mean().cpu())
        speeds.append(sum(row.tokens for row in rows) / (time.perf_counter() - began))
    return median(speeds), loss


def profile(path: Path, workload: Workload) -> list[list[str]]:
    """The kernels that take most of a prepared path's step."""
    on_card, kinds = path.machine.device.type == "cuda", torch.profiler.ProfilerActivity
    weight = torch.full((), 1e-3, device=path.machine.device)
    with torch.profiler.profile(activities=[kinds.CUDA if on_card else kinds.CPU]) as profiler:
        path.losses(workload.steps[0], weight).values.cpu()
    spent = [
        (each.self_device_time_total if on_card else each.self_cpu_time_total, each.count, each.key)
        for each in profiler.key_averages()
    ]
    total = sum(took for took, *_ in spent)
    most = sorted(spent, reverse=True)[:KERNELS_SHOWN]
    return [[name[:90], f"{calls:,}", f"{took / total:.1%}"] for took, calls, name in most]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.optimisations", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=workloads.HEADLINE)
    parser.add_argument("--steps", type=tools.positive, help="GPU: 4, CPU: 3")
    parser.add_argument("--share", type=float, help="of a step's rows; GPU: 1, CPU: 0.25")
    parser.add_argument("--profile", action="store_true", help="of the last line's step")
    args = tools.parsed(parser, argv, DEFAULTS)
    planned = {name: plan(name, args) for name in args.workloads}
    machine = Machine(
        torch.device(args.device, 0 if args.device == "cuda" else None), args.precision
    )
    budget = int(USABLE_SHARE * machine.free_memory())
    needs = Needs(max(each.longest for each in planned.values()), 0, [], [])
    options = Options(quantize="none", optimizer="adamw")
    subject = load_subject(tools.locate_model(args), needs, options, machine, budget)
    for parameter in trainable.trained(subject.model).values():
        parameter.grad = torch.zeros_like(parameter)
    lines = [["tokens/s", *(f"`{name}`" for name in planned)]]
    with reused():
        for name, path_for in ladder(loading.unwrapped(subject.model), subject.found, machine):
            lines.append([name])
            for workload_name, workload in planned.items():
                speed, loss = measure(path := path_for(workload), workload, budget)
                path.release()
                lines[-1].append(f"{speed:,.0f}")
                print(f"{name}, {workload_name}: {speed:,.0f}, loss {loss:.3f}", file=sys.stderr)
        print(table.of(lines))
        for name, workload in planned.items() if args.profile else ():
            measure(path := path_for(workload), workload, budget)
            print(f"\n{table.of([[f'`{name}`', 'calls', 'share'], *profile(path, workload)])}")
            path.release()


if __name__ == "__main__":
    main()
