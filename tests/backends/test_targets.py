from types import SimpleNamespace

import jax
import pytest

from jmoe.backends.targets import KNOWN_TARGETS, attached_target, parse_target, target_of


def test_known_targets_say_what_they_are():
    assert not any(parse_target(name).generic for name in KNOWN_TARGETS)
    assert parse_target("cuda-sm90").compute_capability == (9, 0)
    assert parse_target("CUDA-SM120").compute_capability == (12, 0)
    assert parse_target("tpu-v5e").generation == "v5e"
    assert parse_target("rocm-gfx942").platform == "rocm"


@pytest.mark.parametrize(
    ("name", "platform", "capability"),
    [("cuda-sm131", "cuda", (13, 1)), ("tpu-v9", "tpu", None), ("abacus", "abacus", None)],
)
def test_an_unknown_target_is_generic_and_keeps_its_platform(name, platform, capability):
    target = parse_target(name)
    assert (target.platform, target.compute_capability) == (platform, capability)
    assert target.generic and target.generation is None


@pytest.mark.parametrize("name", ["", " ", 90])
def test_a_target_needs_a_name(name):
    with pytest.raises(ValueError, match=r"target is .*such as 'cuda-sm90'"):
        parse_target(name)


@pytest.mark.parametrize(
    ("platform", "kind", "capability", "version", "name"),
    [
        ("gpu", "NVIDIA H100 80GB HBM3", "9.0", "cuda 13000", "cuda-sm90"),
        ("gpu", "NVIDIA B200", "10.0", "cuda 13000", "cuda-sm100"),
        ("gpu", "AMD Instinct MI300X", "gfx942:sramecc+", "rocm 70000", "rocm-gfx942"),
        ("gpu", "AMD Radeon", "9.0", "rocm 70000", "rocm-amd-radeon"),
        ("gpu", "Other Maker X1", "", "other", "gpu-other-maker-x1"),
        ("tpu", "TPU v5 lite", "", "", "tpu-v5e"),
        ("tpu", "TPU v5", "", "", "tpu-v5p"),
        ("tpu", "TPU v6 lite", "", "", "tpu-v6e"),
        ("tpu", "TPU7", "", "", "tpu-v7"),
        ("tpu", "TPU7x", "", "", "tpu-v7"),
        ("tpu", "TPU v4 lite", "", "", "tpu-v4-lite"),
        ("METAL", "Apple M3", "", "", "metal-apple-m3"),
    ],
)
def test_devices_get_their_target(platform, kind, capability, version, name):
    client = SimpleNamespace(platform_version=version)
    device = SimpleNamespace(
        platform=platform, device_kind=kind, compute_capability=capability, client=client
    )
    assert target_of(device) == parse_target(name)


def test_the_default_device_is_the_attached_one():
    for device in ("cpu", jax.devices("cpu")[-1]):
        with jax.default_device(device):
            assert attached_target().name == "cpu"


@pytest.mark.parametrize(
    ("target", "names"),
    [
        ("cuda-sm80", ["a100", "NVIDIA A100", "sm_80"]),
        ("cuda-sm89", ["l4", "RTX 4090"]),
        ("cuda-sm90", ["h100", "H200", "cuda-h100", "sm_90a"]),
        ("cuda-sm100", ["b200", "gb200"]),
        ("rocm-gfx942", ["mi300x", "gfx942"]),
        ("tpu-v6e", ["v6e", "trillium", "TPU v6 lite"]),
        ("tpu-v7", ["v7", "tpu7x", "ironwood"]),
    ],
)
def test_a_chips_name_stands_for_its_target(target, names):
    assert {parse_target(name) for name in names} == {parse_target(target)}


def test_a_chip_of_another_platform_is_not_taken_for_it():
    assert parse_target("tpu-h100").generic
