"""Arguments that several commands take."""

import argparse
import os
from pathlib import Path

import torch

from sieveops._ascend_setup import load_torch_npu


def find_device(name: str | None) -> torch.device:
    """The device that `--device` names. The default is the accelerator, else the CPU."""
    if name and name.startswith("npu"):
        load_torch_npu()
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    try:
        device = torch.device(name or accelerator or "cpu")
    except RuntimeError as error:
        raise ValueError(f"--device {name!r} is not a device: {error}") from error
    if device.type == "cpu":
        return device
    if not accelerator or device.type != accelerator.type or (device.index or 0) >= torch.accelerator.device_count():
        raise ValueError(f"--device {name!r} is not on this machine")
    return torch.device(device.type, torch.accelerator.current_device_index() if device.index is None else device.index)


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="such as cpu or cuda:1; default: the accelerator, else the CPU")


def device_name(device: torch.device) -> str:
    name_of = getattr(torch.get_device_module(device), "get_device_name", None)
    return f"{device} ({name_of(device)})" if name_of else str(device)


def positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 to 2^31 - 1, got {text!r}")
    return int(text)


def file_path(text: str) -> Path:
    """A shell leaves the tilde in `--json=~/run.json` as it is."""
    return Path(os.path.expanduser(text))
