"""The tiny models that tests/data/models/make.py wrote, and edited copies of them."""

import functools
import json
import shutil
from pathlib import Path

import ml_dtypes  # noqa: F401  safetensors finds bfloat16 by name.
from safetensors.numpy import load_file, save_file

from jmoe.models import load_model

MODELS = Path(__file__).parent / "data" / "models"
FAMILIES = ["granitemoe", "qwen3_moe", "mixtral", "olmoe"]
MESSAGES = [{"role": "system", "content": "<b>"}, {"role": "user", "content": "Où?"}]


@functools.cache
def tiny(family, quantize=None):
    return load_model(MODELS / family, quantize=quantize, dtype="float32")


def expected(family):
    """From transformers: the `logits` of `tokens`, and the `greedy` tokens after `prompt`."""
    return load_file(MODELS / family / "expected.safetensors")


def tensors_of(family):
    return load_file(MODELS / family / "model.safetensors")


def edited(folder, family, tensors=None, **settings):
    """A copy of a model in `folder`, with other tensors or settings."""
    shutil.copytree(MODELS / family, folder, dirs_exist_ok=True)
    edit_json(folder / "config.json", **settings)
    if tensors is not None:
        save_file({name: a.copy() for name, a in tensors.items()}, folder / "model.safetensors")
    return folder


def edit_json(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
