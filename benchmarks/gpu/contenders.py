"""The table of contenders. Their code is imported only by the worker that times them."""

import dataclasses
import pkgutil

from benchmarks.gpu.program import Contender
from benchmarks.gpu.subject import Subject

QUANTIZED = ("fp8", "nvfp4", "int4")


@dataclasses.dataclass(frozen=True)
class Entry:
    """One contender.

    Attributes:
        function: `module:name` in this package, of a function from a subject to a contender.
        options: That function's keywords.
        packages: What must be installed for it.
    """

    function: str
    formats: tuple[str, ...]
    options: dict[str, str | bool] = dataclasses.field(default_factory=dict)
    packages: tuple[str, ...] = ()
    needs_gpu: bool = False
    fp8_activations: bool = False

    @property
    def is_ours(self) -> bool:
        """Whether it is jmoe, so that its failure fails the run."""
        return self.function == "in_jax:ours"

    def build(self, subject: Subject) -> Contender:
        return pkgutil.resolve_name(f"benchmarks.gpu.{self.function}")(subject, **self.options)


_HUMMING = {"packages": ("torch", "humming"), "needs_gpu": True}
#: In the order in which they run, in case time runs out. The last two need the most memory, and
#: have it once the others have left.
CONTENDERS = {
    "pallas-hopper": Entry("in_jax:ours", (*QUANTIZED, "bf16"), {"backend": "pallas-hopper"}),
    "pallas-hopper, fp8 activations": Entry(
        "in_jax:ours",
        ("fp8",),
        {"backend": "pallas-hopper", "activation_format": "fp8"},
        fp8_activations=True,
    ),
    "Humming": Entry("humming_peer:humming", QUANTIZED, **_HUMMING),
    "Humming, fp8 activations": Entry(
        "humming_peer:humming",
        ("fp8",),
        {"fp8_activations": True},
        fp8_activations=True,
        **_HUMMING,
    ),
    "torch._grouped_mm": Entry(
        "in_torch:grouped_mm", ("bf16",), packages=("torch",), needs_gpu=True
    ),
    "pallas-mma": Entry("in_jax:ours", ("int4",), {"backend": "pallas-mma"}),
    "xla": Entry("in_jax:ours", ("int4",), {"backend": "xla"}),
    "Mosaic ragged_dot": Entry("in_jax:mosaic_ragged_dot", ("bf16",), needs_gpu=True),
    "tokamax": Entry("in_jax:tokamax_ragged_dot", ("bf16",), packages=("tokamax",)),
    "vLLM": Entry("in_torch:vllm_fused_moe", ("bf16",), packages=("vllm",), needs_gpu=True),
    "lax.ragged_dot, cuDNN": Entry("in_jax:ragged_dot", ("bf16", *QUANTIZED), {"cudnn": True}),
    "lax.ragged_dot": Entry("in_jax:ragged_dot", ("int4",)),
}
