"""Names for kinds of device, and the kind that is attached."""

import re

import jax

from jmoe.backends.protocol import Target

KNOWN_TARGETS = (
    "cpu",
    "cuda-sm75", "cuda-sm80", "cuda-sm86", "cuda-sm89", "cuda-sm90", "cuda-sm100", "cuda-sm120",
    "rocm-gfx942",
    "tpu-v4", "tpu-v5e", "tpu-v5p", "tpu-v6e", "tpu-v7",
)  # fmt: skip

#: What else people call a target: its chips, in lower case and with no dash, space or underscore.
_OTHER_NAMES = {
    "cuda-sm75": "sm75 t4",
    "cuda-sm80": "sm80 a100 a800 a30",
    "cuda-sm86": "sm86 a10 a10g a40 a6000 rtxa6000 rtx3090",
    "cuda-sm89": "sm89 l4 l40 l40s rtx4090",
    "cuda-sm90": "sm90 sm90a h100 h200 h800 h20 gh200",
    "cuda-sm100": "sm100 sm100a b100 b200 gb200",
    "cuda-sm120": "sm120 sm120a rtx5090 rtxpro6000",
    "rocm-gfx942": "gfx942 mi300a mi300x mi325x",
    "tpu-v4": "v4",
    "tpu-v5e": "v5e v5lite",
    "tpu-v5p": "v5p",
    "tpu-v6e": "v6e v6lite trillium",
    "tpu-v7": "v7 v7x tpu7 tpu7x ironwood",
}
_PREFIXES = {"cuda": ("", "cuda", "nvidia"), "rocm": ("", "rocm", "amd"), "tpu": ("", "tpu")}
_ALIASES = {
    prefix + name: target
    for target, names in _OTHER_NAMES.items()
    for prefix in _PREFIXES[target.partition("-")[0]]
    for name in names.split()
}

_TPU_GENERATIONS = {
    "TPU v4": "v4",
    "TPU v5 lite": "v5e",
    "TPU v5e": "v5e",
    "TPU v5": "v5p",
    "TPU v5p": "v5p",
    "TPU v6 lite": "v6e",
    "TPU v6e": "v6e",
    "TPU7": "v7",
    "TPU7x": "v7",
}


def parse_target(name: str | Target) -> Target:
    """The target of a name such as `cuda-sm90`, or of a chip such as `h100` or `v6e`.

    An unknown one is generic, on the platform before its first dash.
    """
    if isinstance(name, Target):
        return name
    if not isinstance(name, str) or not name.strip():
        raise ValueError(f"target is {name!r}; it should be a name such as 'cuda-sm90' or 'cpu'")
    name = name.strip().lower()
    name = _ALIASES.get(re.sub(r"[-_ ]", "", name), name)
    platform, _, model = name.partition("-")
    known = name in KNOWN_TARGETS
    sm = re.fullmatch(r"cuda-sm(\d+)(\d)", name)
    return Target(
        name=name,
        platform=platform,
        compute_capability=(int(sm[1]), int(sm[2])) if sm else None,
        generation=model if known and platform == "tpu" else None,
        generic=not known,
    )


def target_of(device: jax.Device) -> Target:
    """The kind of this device."""
    platform = device.platform
    model = re.sub(r"[^a-z0-9]+", "-", device.device_kind.lower()).strip("-")
    if platform == "cpu":
        return parse_target("cpu")
    if platform == "tpu":
        model = _TPU_GENERATIONS.get(device.device_kind, model.removeprefix("tpu-"))
    elif platform in ("gpu", "cuda", "rocm"):
        # Both vendors call their platform "gpu". AMD's capability reads "gfx942", NVIDIA's "9.0".
        capability = str(getattr(device, "compute_capability", ""))
        if capability.startswith("gfx") or "rocm" in device.client.platform_version.lower():
            platform, model = "rocm", capability.partition(":")[0] if "gfx" in capability else model
        elif re.fullmatch(r"\d+\.\d", capability):
            platform, model = "cuda", f"sm{capability.replace('.', '')}"
    return parse_target(f"{platform}-{model}")


def attached_device() -> jax.Device:
    """The local device on which JAX puts new arrays. This starts JAX's backends."""
    default = jax.config.jax_default_device
    if default is None or isinstance(default, str):
        return jax.local_devices(backend=default)[0]
    return default


def attached_target() -> Target:
    """The kind of the attached device."""
    return target_of(attached_device())


def resolve_target(target: str | Target | None) -> Target:
    """The named target, or the attached one for None."""
    return attached_target() if target is None else parse_target(target)
