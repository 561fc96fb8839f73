"""A command's device, its name and its kernels, and a clock that waits for it."""

import functools
import time
from collections.abc import Callable

import torch

import rankone
from rankone._tools.errors import UserError, first_line


def choose_device(name: str) -> torch.device:
    """The name "auto" stands for an accelerator if there is one."""
    if name == "auto":
        name = str(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    try:
        probe = torch.zeros(1, device=name)
        probe.item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(f"device {name!r} is not available: {first_line(error)}") from error
    return probe.device


def hardware_name(device: torch.device) -> str:
    """A CUDA GPU's name, or else the CPU's, which on a Mac is the GPU's too."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return str(torch.cpu.get_capabilities()["cpu_name"])


@functools.cache
def why_no_kernels(device: torch.device) -> str | None:
    """None if the device has a fused path. Asking may compile its kernels."""
    try:
        weight = torch.nn.Parameter(torch.zeros(8, device=device))
        weight.grad = torch.ones_like(weight)
        rankone.Lion([("a weight", weight)], fused=True).step()
    except ValueError as refusal:
        return first_line(refusal)
    except Exception:
        pass  # There are kernels, and the caller's own steps will show what is wrong with them.
    return None


def clock(device: torch.device) -> float:
    """The time in seconds, once the device has finished what it was given."""
    if device.type == "mps":  # Its function takes no device.
        torch.mps.synchronize()
    else:
        torch.get_device_module(device).synchronize(device)
    return time.perf_counter()


def seconds_for(call: Callable[[], object], device: torch.device) -> float:
    """From an idle device to an idle device, so the host's share counts too."""
    started = clock(device)
    call()
    return clock(device) - started
