"""Cases for FP8 activations, on the backends that offer them for FP8 weights."""

import numpy as np

from jmoe.backends.protocol import Problem, Projection
from jmoe.backends.selection import reasons_against
from jmoe.conformance import layer_cases, matmul_cases, reference
from jmoe.conformance.case import Scope, case, compare
from jmoe.conformance.trial import Trial
from jmoe.ops.matmul import grouped_matmul

ONE, MAIN, ALL = Scope

#: A small difference in a hidden row moves some of its codes by a whole step. Leaving out the
#: rounding altogether is an error of over 4e-2.
LAYER_TOLERANCES = {"bfloat16": 2.5e-2, "float32": 5e-3}


def rounded(x: np.ndarray) -> np.ndarray:
    """`[M, K]` on the nearest e4m3 values, once each 128 inputs of a row are scaled to 448."""
    grid = reference.VALUES["e4m3"][:127]
    blocks = []
    for block in np.split(x.astype(np.float64), range(128, x.shape[1], 128), axis=1):
        scale = np.abs(block).max(axis=1, keepdims=True, initial=1e-30) / 448
        codes = np.rint(np.interp(np.abs(block) / scale, grid, np.arange(127)))  # Ties go to even.
        blocks.append(np.sign(block) * grid[np.nan_to_num(codes).astype(int)] * scale)
    return np.concatenate(blocks, axis=1)


def _is_offered(trial: Trial) -> bool:
    easy = Projection(format=trial.format, k=256, n=256)
    problem = Problem(projections=(easy,), dtype=trial.dtype, activations="fp8")
    declined = reasons_against(trial.backend, problem, trial.target)
    return trial.format.element == "e4m3" and not declined


def _check_matmul(trial: Trial, rows: int) -> float:
    """Each row and block has a scale of its own. Float32 rows seldom lie halfway between codes."""
    weights, x = trial.sample(matmul_cases.SHAPE).packed(), trial.tokens(rows, matmul_cases.K, "f")
    x[1], x[2, :128], x[3, 0] = 0, 0, np.nan
    x[4::2, 128:] *= 2**-20
    x[5] *= 2**20
    sizes = [rows // 3, 0, rows // 2, 1]
    y = grouped_matmul(x, trial.prepare(weights), sizes, dtype=trial.dtype, activation_format="fp8")
    return trial.compare(y, reference.grouped_matmul(rounded(x), weights, sizes))


@case("features", small=MAIN, medium=ALL, applies=_is_offered)
def fp8_activations(trial: Trial) -> float:
    return _check_matmul(trial, matmul_cases.ROWS)


@case("features", medium=MAIN, applies=_is_offered)
def fp8_activations_in_prefill(trial: Trial) -> float:
    return _check_matmul(trial, matmul_cases.PREFILL_ROWS)


def _check_layer(trial: Trial, tokens: int) -> float:
    layer = layer_cases.layer_of(layer_cases.random_samples(trial))
    x = trial.tokens(tokens, layer_cases.H, np.float32)
    ids, weights = layer_cases.random_routing(trial, tokens)
    expected = np.zeros(x.shape)
    for expert in range(layer_cases.E):
        w = {name: reference.matrix(packed, expert) for name, packed in layer.weights.items()}
        gate, up = rounded(x) @ w["gate"], rounded(x) @ w["up"]
        hidden = (gate / (1 + np.exp(-gate)) * up).astype(trial.dtype)
        share = np.where(ids == expert, weights, 0).sum(axis=1, keepdims=True)
        expected += share * (rounded(hidden) @ w["down"])
    moe = trial.experts(layer, layer_cases.TOP_K).prepare(
        target=trial.target, interpret=trial.interpret, activation_format="fp8"
    )
    y = trial.programs.run_experts(moe, x, ids, weights)
    return compare(y, expected, LAYER_TOLERANCES[trial.dtype.name])


@case("features", small=MAIN, applies=_is_offered)
def layer_with_fp8_activations(trial: Trial) -> float:
    return _check_layer(trial, layer_cases.TOKENS)


@case("features", medium=MAIN, applies=_is_offered)
def layer_with_fp8_activations_in_prefill(trial: Trial) -> float:
    return _check_layer(trial, layer_cases.PREFILL_TOKENS)
