"""Names the chip behind a device."""

from functools import cache
from typing import NamedTuple

import torch


class Hardware(NamedTuple):
    """A chip. `assumed` marks one that is asked about but not present: it has its usual toolchain and no more."""

    name: str  # "cpu", "sm90", "gfx942", "a2", "npu" for an unknown Ascend chip, or another device's type
    device_type: str
    assumed: bool = False
    soc: int = 0  # an Ascend chip's SoC number

    @property
    def capability(self) -> int:
        """An NVIDIA GPU's compute capability, such as 90; 0 on any other chip."""
        return int(self.name[2:]) if self.name.startswith("sm") else 0


_ASCEND_SOCS = {"a2": range(220, 226), "a3": range(250, 257), "a5": range(260, 261)}
_GPUS = ("sm80", "sm89", "sm90", "sm100", "sm103", "sm120", "gfx942", "gfx950")

KNOWN_HARDWARE = {
    "cpu": Hardware("cpu", "cpu", assumed=True),
    **{name: Hardware(name, "cuda", assumed=True) for name in _GPUS},
    **{name: Hardware(name, "npu", assumed=True, soc=socs[0]) for name, socs in _ASCEND_SOCS.items()},
}


@cache
def probe(device: torch.device) -> Hardware:
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        if torch.version.hip:
            return Hardware(properties.gcnArchName.split(":")[0], "cuda")
        return Hardware(f"sm{properties.major}{properties.minor}", "cuda")
    if device.type == "npu":
        return _probe_ascend(device)
    return Hardware(device.type, device.type)


def _probe_ascend(device: torch.device) -> Hardware:
    import torch_npu

    with torch_npu.npu.device(device):
        soc = torch_npu.npu.get_soc_version()
    name = next((name for name, socs in _ASCEND_SOCS.items() if soc in socs), "npu")
    return Hardware(name, "npu", soc=soc)
