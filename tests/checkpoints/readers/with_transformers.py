"""What transformers makes of checkpoints. It needs torch, and not jmoe.

`make FOLDER` saves a random one-layer model of each family. `run X FOLDER ...` loads each as a user
would, and saves as y.npy what its MoE block gives for the array X, or else the error as error.txt.
"""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers

# More than one FP8 block each way: a single scale would broadcast, and hide a reader that cannot.
SIZES = {
    "vocab_size": 32, "hidden_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2,
    "num_key_value_heads": 2, "head_dim": 128, "num_experts_per_tok": 2,
    "intermediate_size": 256, "moe_intermediate_size": 256, "shared_expert_intermediate_size": 256,
    "num_local_experts": 3, "num_experts": 3, "n_routed_experts": 3,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.06,
}  # fmt: skip
GROUPS = {"first_k_dense_replace": 0, "n_group": 1, "topk_group": 1}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 128}
FAMILIES = {
    "mixtral": {},
    "phimoe": {},
    "olmoe": {},
    "granitemoe": {},
    "qwen2_moe": {},
    "qwen3_moe": {},
    "qwen3_next": {"layer_types": ["full_attention"]},
    "qwen3_5_moe_text": {"layer_types": ["full_attention"]},
    "deepseek_v2": GROUPS | LATENT,
    "deepseek_v3": GROUPS | LATENT,
    "glm4_moe": GROUPS,
    "gpt_oss": {},
    "llama4_text": {},
}


def make(folder):
    torch.manual_seed(0)
    for family, settings in FAMILIES.items():
        config = transformers.AutoConfig.for_model(family, **SIZES | settings)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        for name, parameter in model.named_parameters():
            if name.endswith(("gate.weight", "_bias")):  # Some start as zeros.
                torch.nn.init.normal_(parameter, std=0.06)
        model.save_pretrained(folder / family)
        if family in ("mixtral", "phimoe"):
            model.save_pretrained(folder / f"{family}_stacked", save_original_format=False)


def run(folder, x):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model(torch.tensor([[1]]))  # Linear modules are decompressed by the first call.
    layer = model.model.layers[0]
    names = ("mlp", "block_sparse_moe", "feed_forward")
    block = next(getattr(layer, name) for name in names if hasattr(layer, name))
    y = block(torch.from_numpy(x)[None].to(model.dtype))
    return (y[0] if isinstance(y, tuple) else y).float().numpy().reshape(x.shape)


transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
torch.set_grad_enabled(False)
verb, first, *folders = sys.argv[1:]
if verb == "make":
    make(Path(first))
for folder in map(Path, folders):
    try:
        np.save(folder / "y.npy", run(folder, np.load(first)))
    except Exception as error:
        (folder / "error.txt").write_text(repr(error))
