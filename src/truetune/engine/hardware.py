"""What the machine is, so that a resumed run can tell whether it has moved."""

import platform

import torch


def hardware() -> str:
    """Equal on machines that suit the same device, precision and memory plan."""
    cards = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    return ", ".join([f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}", *cards])
