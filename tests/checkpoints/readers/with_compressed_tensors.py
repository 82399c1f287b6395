"""Saves as values.npz what compressed-tensors itself reads from each folder. It needs torch."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from compressed_tensors.utils.match import is_match
from safetensors.torch import load_file

for folder in map(Path, sys.argv[1:]):
    described = json.loads((folder / "config.json").read_text())["quantization_config"]
    config = QuantizationConfig.model_validate(described)
    modules = {}
    for file in folder.glob("*.safetensors"):
        for name, tensor in load_file(file).items():
            module, _, suffix = name.rpartition(".")
            # Widened, so that products are not rounded to the scales' own type.
            widen = tensor.dtype in (torch.bfloat16, torch.float16)
            modules.setdefault(module, {})[suffix] = tensor.float() if widen else tensor
    values = {}
    for name, tensors in modules.items():
        for scheme in config.config_groups.values():
            if is_match(name, torch.nn.Linear(1, 1), scheme.targets, config.ignore):
                compressor = BaseCompressor.get_value_from_registry(scheme.format)
                values[name] = compressor.decompress(tensors, scheme)["weight"].float().numpy()
    np.savez(folder / "values.npz", **values)
