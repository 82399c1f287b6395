"""Prefill and decode for one sequence.

A step is a few jitted programs, each of some blocks, and those that are alike share one. So compile
time does not grow with depth, no weights are stacked or sliced, and layers may differ in format.
"""

import functools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jmoe import _checks
from jmoe.models.attention import Cache, Positions
from jmoe.models.config import DecoderConfig
from jmoe.models.decoder import Block, Decoder, Vocabulary

#: The prompt goes in chunks of at most this many tokens, which bounds the attention scores.
PREFILL_CHUNK = 256
#: Chunks and caches come in this size times a power of two, so that prompts share programs.
SMALLEST_BUCKET = 128
#: Starting a program costs a tenth of what a small block takes for one token, so several share it.
BLOCKS_IN_DECODE_PROGRAM = 8

#: Some of the blocks, and `_through` bound to them.
_Program = tuple[slice, Callable[..., tuple[jax.Array, list[Cache]]]]


def generate(
    model: Decoder,
    prompt: Sequence[int] | np.ndarray,
    *,
    max_tokens: int = 256,
    temperature: float = 0.0,
    seed: int = 0,
    stop: Collection[int] = (),
) -> Iterator[int]:
    """The ids of the tokens that follow `prompt`, each as soon as it is chosen.

    Args:
        model: From `load_model`.
        prompt: Token ids, at least one.
        max_tokens: It also ends when the sequence fills the model's `max_position_embeddings`.
        temperature: 0 takes the likeliest token; otherwise it samples from `logits / temperature`.
        seed: For sampling, from 0 to 2^32 - 1.
        stop: Ids that end the sequence. The one that does is the last to be given.
    """
    _checks.check_type("model", model, Decoder)
    ids = check_request(model.config, prompt, max_tokens, temperature, seed)
    count = min(max_tokens, model.config.max_positions - len(ids) + 1)
    return _generate(model, ids, count, temperature, seed, frozenset(stop))


def check_request(
    config: DecoderConfig, prompt: Any, max_tokens: int, temperature: float, seed: int
) -> np.ndarray:
    """The prompt as an array. It needs no weights, so it can come before loading them."""
    _checks.check_count("max_tokens", max_tokens)
    if not 0 <= temperature < math.inf:
        raise ValueError(f"temperature is {temperature}; it should be finite and at least 0")
    if not 0 <= seed < 2**32:
        raise ValueError(f"seed is {seed}; it should be from 0 to {2**32 - 1}")
    ids = check_ids(config, prompt, "the prompt")
    config.check_length(len(ids), "the prompt")
    return ids


def check_ids(config: DecoderConfig, tokens: Any, name: str) -> np.ndarray:
    ids = np.asarray(tokens)
    if ids.ndim != 1 or not ids.size or ids.dtype.kind not in "iu":
        raise ValueError(
            f"{name} is {ids.dtype} of shape {list(ids.shape)}; it should be a list of at least "
            "one token id"
        )
    for id in ids[(ids < 0) | (ids >= config.vocab_size)]:
        raise ValueError(f"{name} has the id {id}; the model's are 0 to {config.vocab_size - 1}")
    return ids.astype(np.int32)


def _generate(
    model: Decoder,
    prompt: np.ndarray,
    count: int,
    temperature: float,
    seed: int,
    stop: frozenset[int],
) -> Iterator[int]:
    state, choose = _SequenceState(model), _bind(_choose, model.vocabulary)
    sampling = (np.float32(temperature), jax.random.key(np.uint32(seed))) if temperature else None
    x = state.read_prompt(prompt)
    for left in reversed(range(count)):
        token = int(choose(x, np.int32(state.length), sampling))
        if token < 0:
            raise ValueError(
                f"the logits of token {state.length} are not finite; check the weights"
            )
        yield token
        if token in stop or not left:
            return
        x = state.read_token(token)


class _SequenceState:
    """The caches of one sequence. Reading tokens gives the blocks' `[1, H]` output for the last."""

    def __init__(self, model: Decoder) -> None:
        self.length = 0
        self._config, self._blocks = model.config, list(model.blocks)
        self._embed = _bind(_embed, model.vocabulary)
        self._caches: list[Cache] = []

    def read_prompt(self, prompt: np.ndarray) -> jax.Array:
        # Padding leaves keys after the prompt's. Each is overwritten before any token can see it.
        size, programs = min(_bucket(len(prompt)), PREFILL_CHUNK), self._programs(1)
        for start in range(0, len(prompt), size):
            chunk = prompt[start : start + size]
            x = self._step(programs, np.pad(chunk, (0, size - len(chunk))), np.int32(len(chunk)))
            self.length += len(chunk)
        return _row(x, np.int32(len(chunk) - 1))

    def read_token(self, token: int) -> jax.Array:
        x = self._step(self._decode_programs, np.array([token], np.int32), None)
        self.length += 1
        return x

    @functools.cached_property
    def _decode_programs(self) -> list[_Program]:
        return self._programs(BLOCKS_IN_DECODE_PROGRAM)

    def _programs(self, blocks_in_each: int) -> list[_Program]:
        starts = range(0, len(self._blocks), blocks_in_each)
        parts = (slice(start, start + blocks_in_each) for start in starts)
        return [(part, _bind(_through, self._blocks[part], donate=(2,))) for part in parts]

    def _step(
        self, programs: list[_Program], tokens: np.ndarray, real: np.int32 | None
    ) -> jax.Array:
        """`real` counts a chunk's tokens. Of the last block's outputs, only one can be needed."""
        self._make_room(_bucket(self.length + len(tokens)))
        x, positions = self._embed(tokens, np.int32(self.length), real)
        for part, run in programs:
            if real is not None and part.start == len(self._blocks) - 1:
                positions = positions._replace(unused=jax.device_put(real - np.int32(1)))
            x, self._caches[part] = run(x, self._caches[part], positions)
        return x

    def _make_room(self, capacity: int) -> None:
        """Attention reads the whole cache, so it grows only when it is full."""
        if not self._caches:
            self._caches = [_empty_cache(self._config, capacity) for _ in self._blocks]
        elif capacity > self._caches[0].keys.shape[-2]:
            for index in range(len(self._caches)):  # One at a time, so that memory does not double.
                self._caches[index] = _grown_cache(self._caches[index], capacity)


_empty_cache = jax.jit(Cache.empty, static_argnums=(0, 1))
_grown_cache = jax.jit(Cache.grown, static_argnums=1)
_one_block = jax.jit(Block.__call__)  # Blocks that are alike are traced once.
_row = jax.jit(jax.lax.dynamic_index_in_dim)


def _bucket(tokens: int) -> int:
    return max(SMALLEST_BUCKET, 1 << (tokens - 1).bit_length())


def _embed(
    vocabulary: Vocabulary, tokens: jax.Array, start: jax.Array, real: jax.Array | None
) -> tuple[jax.Array, Positions]:
    return vocabulary.embed(tokens), Positions.of(vocabulary.config, len(tokens), start, real)


def _through(
    blocks: list[Block], x: jax.Array, caches: list[Cache], positions: Positions
) -> tuple[jax.Array, list[Cache]]:
    filled = []
    for block, cache in zip(blocks, caches, strict=True):
        x, cache = _one_block(block, x, cache, positions)
        filled.append(cache)
    return x, filled


def _choose(
    vocabulary: Vocabulary,
    x: jax.Array,
    position: jax.Array,
    sampling: tuple[jax.Array, jax.Array] | None,
) -> jax.Array:
    """The token after `[1, H]`, or -1 if its logits are not finite."""
    logits = vocabulary.logits(x)[0]
    if sampling:
        temperature, key = sampling
        # Scaling the noise, not the logits, cannot overflow at a tiny temperature.
        noise = jax.random.gumbel(jax.random.fold_in(key, position), logits.shape, jnp.float32)
        logits += temperature * noise
    return jnp.where(jnp.isfinite(logits).all(), logits.argmax(), -1)


def _bind(
    method: Callable[..., Any], module: nnx.Module | list[Block], donate: tuple[int, ...] = ()
) -> Callable[..., Any]:
    """`method` of `module`, jitted. Flattening a module takes longer than many blocks run."""
    leaves, structure = jax.tree.flatten(module)
    return functools.partial(_jitted(method, structure, donate), leaves)


@functools.lru_cache(64)
def _jitted(method: Callable[..., Any], structure: Any, donate: tuple[int, ...]) -> Any:
    def run(leaves: list[jax.Array], *arguments: Any) -> Any:
        return method(structure.unflatten(leaves), *arguments)

    # Only the outermost jit can ask for wide vectors. A CPU without them ignores the request.
    options = {"xla_cpu_prefer_vector_width": 512} if jax.default_backend() == "cpu" else None
    return jax.jit(run, donate_argnums=donate, compiler_options=options)
