"""Quantized Mixture-of-Experts for JAX."""

from jmoe import export
from jmoe.activation import Activation
from jmoe.checkpoints import load_layer, load_layers
from jmoe.layers.config import MoEConfig, SharedExpert, select
from jmoe.layers.model import quantize_model, update_layers
from jmoe.layers.moe import MoE
from jmoe.layers.stack import stack
from jmoe.layers.stats import RouterStats, tokens_per_expert
from jmoe.ops.matmul import grouped_matmul
from jmoe.ops.weights import QuantizedWeights, dequantize, fake_quantize, quantize
from jmoe.routing import GroupLimit, Routing, SparseMixer

__all__ = [
    "Activation",
    "GroupLimit",
    "MoE",
    "MoEConfig",
    "QuantizedWeights",
    "RouterStats",
    "Routing",
    "SharedExpert",
    "SparseMixer",
    "dequantize",
    "export",
    "fake_quantize",
    "grouped_matmul",
    "load_layer",
    "load_layers",
    "quantize",
    "quantize_model",
    "select",
    "stack",
    "tokens_per_expert",
    "update_layers",
]
