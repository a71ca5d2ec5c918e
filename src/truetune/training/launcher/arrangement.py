"""How many devices a job takes, and what each of them holds."""

import os
from dataclasses import replace

from truetune.engine.mesh.meeting import Seat, present
from truetune.findings import Finding, UsageError
from truetune.options import Options
from truetune.progress import Choice

MOST_CPU_PROCESSES = max(8, os.cpu_count() or 1)


def first_choices(asked: Options, kind: str, quantised_as: str | None) -> list[Choice]:
    """`kind` is the device's. There is nothing to say of a machine's only device."""
    count, why = _count(asked, kind)
    ways = asked.tensor_parallel
    if count % ways:
        raise UsageError(f"--tensor-parallel {ways} must divide the number of devices, {count}.")
    if count == 1:
        return []
    choices = [Choice("devices", count, why)]
    if ways > 1:
        choices.append(Choice("tensor_parallel", ways, f"rows are dealt {count // ways} ways"))
    if count == ways:
        choices.append(Choice("shard", "off", "the layers are split between all the devices"))
    elif asked.shard == "auto":
        choices.append(Choice("shard", "off", "a replica fits"))
    else:
        choices.append(Choice("shard", asked.shard, "as asked"))
    if (asked.shard == "on" or ways > 1) and (obstacle := _obstacle(asked, quantised_as)):
        way = "leave --tensor-parallel out" if ways > 1 else "pass --shard off"
        raise UsageError(f"{obstacle} needs whole weights on each device. Drop it, or {way}.")
    return choices


def _count(asked: Options, kind: str) -> tuple[int, str]:
    there, seat = present(kind), Seat.given()
    if seat is None:
        count = here = asked.devices or there or asked.tensor_parallel
        why = "as asked" if asked.devices or not there else "all that are present"
    elif asked.devices in (None, seat.world):
        count, here, why = seat.world, seat.local_world, "as torchrun started them"
    else:
        raise UsageError(
            f"--devices is {asked.devices}, but torchrun started {seat.world} processes. Pass "
            f"--devices {seat.world}."
        )
    if here > (limit := there or MOST_CPU_PROCESSES):
        option = "--nproc-per-node" if seat else "--devices"
        raise UsageError(
            f"This machine has room for {limit} {kind} devices, not {here}. Lower {option}."
        )
    return count, why


def _obstacle(options: Options, quantised_as: str | None) -> str:
    """What rules out cutting the weights, if anything does."""
    cuttable = ("auto", "none") if options.tensor_parallel > 1 else ("auto", "none", "4bit")
    obstacles = {
        "A checkpoint that is quantised already": quantised_as,
        f"--quantize {options.quantize}": options.quantize not in cuttable,
        "--optimizer adamw-8bit": options.optimizer == "adamw-8bit",
        "--dora": options.dora,
        "--fp32-modules": options.fp32_modules,
    }
    return next((name for name, applies in obstacles.items() if applies), "")


def remedy(
    asked: Options, tried: Options, finding: Finding, quantised_as: str | None, usual: list[Choice]
) -> list[Choice]:
    """Sharding changes no result, so it comes before the `usual` remedy, and may rule it out."""
    replicated = tried.shard == "off" and (tried.devices or 1) > tried.tensor_parallel
    may_shard = replicated and asked.shard == "auto" and not _obstacle(tried, quantised_as)
    if finding.code == "out-of-memory" and may_shard:
        return [Choice("shard", "on", "a replica does not fit in memory")]
    is_cut = (tried.devices or 1) > 1 and (tried.shard == "on" or tried.tensor_parallel > 1)
    remedied = replace(tried, **{choice.name: choice.value for choice in usual})
    return [] if is_cut and _obstacle(remedied, quantised_as) else usual
