"""`write_gguf.py FOLDER OUT`: a GraniteMoE checkpoint for llama.cpp, in llama.cpp's environment.

The experts become Q4_0, which like jmoe's int4 has a 16-bit scale for 32 codes of four bits, and
the other matrices stay in bfloat16. The file has no tokenizer, as the benchmark passes ids.
"""

import json
import sys
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  safetensors finds bfloat16 by name.
import numpy as np
from safetensors import safe_open

TYPES = gguf.GGMLQuantizationType


def describe(out: gguf.GGUFWriter, config: dict) -> None:
    out.add_tokenizer_model("none")
    out.add_vocab_size(config["vocab_size"])
    out.add_block_count(config["num_hidden_layers"])
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_expert_count(config["num_local_experts"])
    out.add_expert_used_count(config["num_experts_per_tok"])
    out.add_head_count(config["num_attention_heads"])
    out.add_head_count_kv(config["num_key_value_heads"])
    out.add_rope_freq_base(float(config["rope_theta"]))
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    out.add_attention_scale(config["attention_multiplier"])
    out.add_embedding_scale(config["embedding_multiplier"])
    out.add_residual_scale(config["residual_multiplier"])
    out.add_logit_scale(config["logits_scaling"])


def pair_neighbours(matrix: np.ndarray, head_size: int) -> np.ndarray:
    """Reorders a head's outputs: RoPE pairs `i` with `i + D / 2` here, and neighbours there."""
    within_head = np.arange(head_size).reshape(2, -1).T.ravel()
    return matrix[np.add.outer(np.arange(0, len(matrix), head_size), within_head).ravel()]


def write(folder: Path, path: Path) -> None:
    config = json.loads((folder / "config.json").read_text())
    head_size = config["hidden_size"] // config["num_attention_heads"]
    file, out = (
        safe_open(folder / "model.safetensors", "numpy"),
        gguf.GGUFWriter(path, "granitemoe"),
    )
    describe(out, config)

    def read(module: str) -> np.ndarray:
        return file.get_tensor(f"model.{module}.weight")

    def add(module: str, values: np.ndarray, kind: TYPES) -> None:
        data = gguf.quants.quantize(values.astype(np.float32), kind)
        out.add_tensor(f"{module}.weight", data, raw_dtype=kind)

    add("token_embd", read("embed_tokens"), TYPES.BF16)
    add("output_norm", read("norm"), TYPES.F32)
    for index in range(config["num_hidden_layers"]):
        ours, theirs = f"layers.{index}", f"blk.{index}"
        add(f"{theirs}.attn_norm", read(f"{ours}.input_layernorm"), TYPES.F32)
        add(f"{theirs}.ffn_norm", read(f"{ours}.post_attention_layernorm"), TYPES.F32)
        for name in ("q", "k", "v", "output"):
            matrix = read(f"{ours}.self_attn.{name[0]}_proj")
            matrix = pair_neighbours(matrix, head_size) if name in ("q", "k") else matrix
            add(f"{theirs}.attn_{name}", matrix, TYPES.BF16)
        moe = f"{ours}.block_sparse_moe"
        add(f"{theirs}.ffn_gate_inp", read(f"{moe}.router.layer"), TYPES.F32)
        experts = *np.split(read(f"{moe}.input_linear"), 2, axis=1), read(f"{moe}.output_linear")
        for name, stack in zip(("gate", "up", "down"), experts, strict=True):
            add(f"{theirs}.ffn_{name}_exps", stack, TYPES.Q4_0)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


if __name__ == "__main__":
    source, destination = map(Path, sys.argv[1:])
    write(source, partial := destination.with_suffix(".partial"))
    partial.replace(destination)
