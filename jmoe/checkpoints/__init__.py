"""Hugging Face checkpoints in and out: any quantization convention with any model family."""

from jmoe.checkpoints.load import load_layer, load_layers

__all__ = ["load_layer", "load_layers"]
