"""Qwen3-MoE in float64 NumPy, with no cache: what a server's tokens are compared with."""

import numpy as np

import jmoe
from benchmarks.sglang_server import HEAD

SIZES = {"hidden": 128, "width": 64, "experts": 8, "top_k": 2, "layers": 2, "vocab": 256}


def with_experts_in(format, tensors):
    """The tensors, with each expert's matrix rounded to `format`."""

    def rounded(name):
        names = [name]
        if format == "nvfp4" and "down_proj" not in name:  # Gate and up share an expert scale.
            names += [
                name.replace("gate_", "up_") if "gate_" in name else name.replace("up_", "gate_")
            ]
        matrix = np.concatenate([tensors[name] for name in names])
        values = np.asarray(jmoe.dequantize(jmoe.quantize(matrix.T[None], format)))[0].T
        return values[: len(tensors[name])]

    return {name: rounded(name) if ".experts." in name else t for name, t in tensors.items()}


def _normalized(x):  # Every norm's weights are 1.
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + 1e-6)


def _softmax(x):
    x = np.exp(x - x.max(axis=-1, keepdims=True))
    return x / x.sum(axis=-1, keepdims=True)


def _rotated(x):
    angles = np.arange(len(x))[:, None, None] * 1e4 ** (-np.arange(0, HEAD, 2) / HEAD)
    turned = (x[..., : HEAD // 2] + 1j * x[..., HEAD // 2 :]) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag], axis=-1)


class Reference:
    def __init__(self, tensors):
        self.tensors = {name: np.asarray(t, np.float64) for name, t in tensors.items()}

    def project(self, x, name):
        return x @ self.tensors[f"{name}.weight"].T

    def attention(self, x, prefix):
        q, k, v = (self.project(x, f"{prefix}.{n}_proj").reshape(len(x), -1, HEAD) for n in "qkv")
        scores = np.einsum("thd,shd->hts", _rotated(_normalized(q)), _rotated(_normalized(k)))
        shares = _softmax(np.where(np.tri(len(x), dtype=bool), scores / HEAD**0.5, -np.inf))
        mixed = np.einsum("hts,shd->thd", shares, v).reshape(len(x), -1)
        return self.project(mixed, f"{prefix}.o_proj")

    def experts(self, x, ids, shares, prefix):
        y = np.zeros(x.shape)
        for index in range(SIZES["experts"]):
            name = f"{prefix}.experts.{index}"
            gate, up = (self.project(x, f"{name}.{n}_proj") for n in ("gate", "up"))
            out = self.project(gate / (1 + np.exp(-gate)) * up, f"{name}.down_proj")
            y += out * (shares * (ids == index)).sum(axis=1, keepdims=True)
        return y

    def logits(self, tokens):
        x = self.tensors["model.embed_tokens.weight"][tokens]
        for prefix in (f"model.layers.{layer}" for layer in range(SIZES["layers"])):
            x = x + self.attention(_normalized(x), f"{prefix}.self_attn")
            scores = self.project(_normalized(x), f"{prefix}.mlp.gate")
            ids = np.argsort(-scores, axis=1)[:, : SIZES["top_k"]]
            shares = _softmax(np.take_along_axis(scores, ids, axis=1))
            x = x + self.experts(_normalized(x), ids, shares, f"{prefix}.mlp")
        return self.project(_normalized(x), "lm_head")

    def generate(self, prompt, count):
        tokens = list(prompt)
        for _ in range(count):
            tokens.append(int(self.logits(tokens)[-1].argmax()))
        return tokens[len(prompt) :]
