"""Layers and models as files that run without jmoe: StableHLO, and ONNX out and back in."""

from jmoe.export.onnx_files import from_onnx, to_onnx
from jmoe.export.stablehlo import to_stablehlo

__all__ = ["from_onnx", "to_onnx", "to_stablehlo"]
