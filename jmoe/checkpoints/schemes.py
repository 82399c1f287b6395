"""What a checkpoint's quantization config says: the method, and each module's bits and blocks."""

import dataclasses
import re
import reprlib
from collections.abc import Iterable

from jmoe.checkpoints.foreign_keys import check_quantization_keys
from jmoe.checkpoints.matrix import Module
from jmoe.checkpoints.settings import MAX_WIDTH, CheckpointError, Settings
from jmoe.checkpoints.source import Folder
from jmoe.formats.spec import Format

METHODS = ("fp8", "compressed-tensors", "modelopt", "mxfp4", "gptq", "awq")
CONFIG_KEYS = ("quantization_config", "compression_config")
SIDE_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
_MODELOPT_ALGORITHMS = (
    "fp8", "fp8_per_channel_per_token", "fp8_pb_wo", "nvfp4", "w4a16_nvfp4", "mixed_precision",
)  # fmt: skip
_INTEGER_BITS = (2, 4, 8)
_GPTQ_LAYOUT_KEYS = ("checkpoint_format", "format")
_GPTQ_KEYS = ("bits", "group_size", "sym", "desc_act", "dynamic", *_GPTQ_LAYOUT_KEYS)


@dataclasses.dataclass(frozen=True)
class Scheme:
    """How a module is quantized. `format` lacks the scale type, which the tensors tell."""

    format: Format
    quantizes_activations: bool = False


@dataclasses.dataclass(frozen=True)
class GptqZeros:
    """How to take GPTQ's stored zero points.

    Attributes:
        less_one: Whether they are stored less one, as in version 1.
        midpoint: Whether the config says `sym: true`, which overrules them.
    """

    less_one: bool
    midpoint: bool


@dataclasses.dataclass(frozen=True)
class _Group:
    """One of compressed-tensors' `config_groups`."""

    settings: Settings
    names: frozenset[str]
    patterns: list[re.Pattern[str]]

    def rank(self, names: Iterable[str]) -> int:
        """Lower for a closer match: an exact name, a regular expression, the class, or none."""
        if not self.names.isdisjoint(names):
            return 0
        if any(pattern.match(name) for pattern in self.patterns for name in names):
            return 1
        return 2 if "Linear" in self.names else 3


class Quantization:
    """A checkpoint's quantization config. `method` is None if there is none.

    `notes` says where its files disagree.
    """

    def __init__(self, source: Folder, config: Settings) -> None:
        self.method, self.settings = _find(source, config)
        self._source = source
        self.notes: list[str] = []
        check_quantization_keys(self.settings)
        if self.method in ("gptq", "awq") and (path := source.find("quantize_config.json")):
            side = Settings.read(path)
            check_quantization_keys(side)
            if self.method == "gptq" == side.values.get("quant_method", "gptq"):
                self.settings, self.notes = _prefer_side_file(self.settings, side)
        settings = self.settings
        self._groups: list[_Group] = []
        self._overrides: list[tuple[re.Pattern[str], Settings]] = []
        if self.method == "compressed-tensors":
            groups = settings.section("config_groups")
            self._groups = [_group(groups.section(name)) for name in groups.values]
        elif self.method == "modelopt":
            settings.choice("quant_algo", _MODELOPT_ALGORITHMS)
        elif self.method == "gptq":
            settings.choice("pack_dtype", ("int32",), "int32")
            if settings.flag("is_marlin_format", False):
                settings.refuse("is_marlin_format", "false, as Marlin has a layout of its own")
            dynamic = settings.section("dynamic")
            self._overrides = [
                (_compile(key.removeprefix("+:"), dynamic), dynamic.section(key))
                for key in dynamic.values
                if not key.startswith("-:")
            ]
        elif self.method == "awq":
            settings.choice("version", ("gemm",), "gemm")
            settings.choice("backend", ("autoawq", "auto"), "auto")

    def require(self, module: Module, *methods: str) -> None:
        """Refuses a quantized module unless one of these methods wrote it."""
        if self.method not in methods:
            found = f"quant_method {self.method!r}" if self.method else "no quantization_config"
            for file, method in SIDE_FILES.items():
                if method in methods and self._source.find(file):
                    found += f", which overrules {file}; remove whichever is out of date"
            raise CheckpointError(
                f"{module.name} is stored as {' or '.join(methods)} would store it, but "
                f"{self.settings.file} has {found}"
            )

    def compressed_tensors(self, module: Module, kind: str) -> Scheme:
        """The scheme of the group of this kind, int or float, that best matches the module."""
        groups = [g for g in self._groups if g.settings.section("weights").values]
        groups = [g for g in groups if _kind(g.settings.section("weights")) == kind]
        if not groups:
            self.settings.refuse("config_groups", f"one with {kind} weights, for {module.name}")
        group = min(groups, key=lambda g: g.rank((module.name, *module.aliases))).settings
        weights = group.section("weights")
        bits = weights.choice("num_bits", _INTEGER_BITS if kind == "int" else (4, 8), 8)
        size = weights.integer("group_size", 0, least=-1)
        strategy = weights.choice(
            "strategy",
            ("tensor", "channel", "group", "tensor_group", "block"),
            {0: "tensor", -1: "channel"}.get(size, "group"),
        )
        if strategy == "block":
            block_k, block_n = _block(weights, "block_structure")
        else:
            block_k = weights.integer("group_size") if "group" in strategy else None
            block_n = None if strategy == "tensor" else 1
        format = Format(
            element=f"int{bits}" if kind == "int" else {4: "e2m1", 8: "e4m3"}[bits],
            block_k=block_k,
            block_n=block_n,
            zero_points=kind == "int" and not weights.flag("symmetric", True),
            permuted=weights.values.get("actorder") in ("group", "dynamic", True),
        )
        return Scheme(format, "input_activations" in group or "output_activations" in group)

    def fp8(self) -> Scheme:
        block_k = block_n = None
        if "weight_block_size" in self.settings:
            block_k, block_n = _block(self.settings, "weight_block_size")
        return Scheme(Format(element="e4m3", block_k=block_k, block_n=block_n), True)

    def gptq(self, module: Module) -> tuple[Format, GptqZeros]:
        base, names = self.settings, (module.name, *module.aliases)
        matches = (s for pattern, s in self._overrides if any(map(pattern.match, names)))
        override = next(matches, None)
        settings = Settings(base.values | override.values, base.file) if override else base
        format = Format(
            element=f"int{settings.choice('bits', _INTEGER_BITS)}",
            block_k=_group_size(settings, "group_size"),
            block_n=1,
            zero_points=not settings.flag("sym", True),
            permuted=settings.flag("desc_act", False) and not settings.flag("static_groups", False),
        )
        # With no `sym` at all, only the stored zero points can tell.
        midpoint = settings.flag("sym", False)
        key = settings.first_key(*_GPTQ_LAYOUT_KEYS)
        layout = settings.choice(key, ("gptq", "gptq_v2"), "gptq")
        if settings.choice("format", ("gptq", "gptq_v2"), layout) != layout and not midpoint:
            settings.refuse("format", f"the same as checkpoint_format, {layout!r}")
        return format, GptqZeros(less_one=layout == "gptq", midpoint=midpoint)

    @property
    def declares_activations(self) -> bool:
        """Whether a GPTQ or AWQ config quantizes activations, as GPTQModel or AutoRound say it."""
        return "activation" in self.settings or self.settings.integer("act_bits", 16) < 16

    def awq(self) -> Format:
        settings = self.settings
        return Format(
            element=f"int{settings.choice(settings.first_key('bits', 'w_bit'), (4,))}",
            block_k=_group_size(settings, settings.first_key("group_size", "q_group_size")),
            block_n=1,
            zero_points=True,
        )


def _find(source: Folder, config: Settings) -> tuple[str | None, Settings]:
    for holder in (config, config.section("text_config")):
        settings = holder.section(holder.first_key(*CONFIG_KEYS))
        if settings.values:
            default = "modelopt" if "quant_algo" in settings else None
            if settings.values.get("quant_method") in ("modelopt_fp4", "modelopt_mixed"):
                return "modelopt", settings
            return settings.choice("quant_method", METHODS, default), settings
    for file, method in SIDE_FILES.items():
        if path := source.find(file):
            settings = Settings.read(path)
            settings = settings.section("quantization") if "quantization" in settings else settings
            return settings.choice("quant_method", METHODS, method), settings
    return None, Settings({}, config.file)


def _prefer_side_file(main: Settings, side: Settings) -> tuple[Settings, list[str]]:
    """GPTQ's settings, and a note for each that was overruled. GPTQModel reads `side` first."""
    stated = {key: value for key, value in side.values.items() if value is not None}
    if (layout := side.first_key(*_GPTQ_LAYOUT_KEYS)) in side:  # Two names for one setting.
        stated = {key: stated[layout] for key in _GPTQ_LAYOUT_KEYS if key in main} | stated
    notes = [
        f"{key} is {reprlib.repr(main.values[key])} in config.json and "
        f"{reprlib.repr(stated[key])} in quantize_config.json, which is followed, as in GPTQModel"
        for key in _GPTQ_KEYS
        if key in main and key in stated and main.values[key] != stated[key]
    ]
    origin = side if notes else main
    return Settings(main.values | stated, origin.file, origin.prefix), notes


def _group(settings: Settings) -> _Group:
    targets = settings.list_of("targets", str)
    patterns = [_compile(target[3:], settings) for target in targets if target.startswith("re:")]
    return _Group(settings, frozenset(targets), patterns)


def _kind(weights: Settings) -> str:
    return weights.choice("type", ("int", "float"), "int")


def _compile(pattern: str, settings: Settings) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise CheckpointError(
            f"{settings.file}: {pattern!r} is not a regular expression: {error}"
        ) from None


def _block(settings: Settings, key: str) -> tuple[int | None, int | None]:
    """Inputs and outputs to a block; files list them the other way round."""
    sizes = settings.list_of(key, int)
    if len(sizes) != 2 or not all(0 < size <= MAX_WIDTH for size in sizes):
        settings.refuse(key, f"two sizes from 1 to the limit of {MAX_WIDTH:,}")
    return sizes[1], sizes[0]


def _group_size(settings: Settings, key: str) -> int | None:
    return None if settings.values.get(key) == -1 else settings.integer(key)
