"""What the kernels need to know about each TPU generation."""

import dataclasses

SUBLANES, LANES = 8, 128


@dataclasses.dataclass(frozen=True, kw_only=True)
class Chip:
    """One JAX device of a generation.

    Attributes:
        vmem_bytes: Of each core.
        mxu: Rows and columns of its matrix units.
        cores: That share the device. The two cores of a v7 chip are two devices.
        narrow_types: Whether it widens 8-bit and 4-bit numbers, and multiplies by them as they are.
        bf16_arithmetic: Whether its vector unit computes in bfloat16.
        ocp_floats: Whether it knows e4m3fn and e2m1. Earlier chips have e5m2 and e4m3b11fnuz.
    """

    vmem_bytes: int
    mxu: int = 128
    cores: int = 1
    narrow_types: bool = True
    bf16_arithmetic: bool = False
    ocp_floats: bool = False


CHIPS = {
    "v4": Chip(vmem_bytes=16 << 20, cores=2, narrow_types=False),
    "v5e": Chip(vmem_bytes=128 << 20),
    "v5p": Chip(vmem_bytes=64 << 20, cores=2),
    "v6e": Chip(vmem_bytes=128 << 20, mxu=256, bf16_arithmetic=True),
    "v7": Chip(vmem_bytes=64 << 20, mxu=256, bf16_arithmetic=True, ocp_floats=True),
}


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
