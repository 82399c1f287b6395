"""A compact decoder around `jmoe.MoE`, for GraniteMoE, Qwen3-MoE, Mixtral and OLMoE."""

from jmoe.models.decoder import Decoder
from jmoe.models.generation import generate
from jmoe.models.load import load_model
from jmoe.models.tokenizer import Tokenizer, load_tokenizer

__all__ = ["Decoder", "Tokenizer", "generate", "load_model", "load_tokenizer"]
