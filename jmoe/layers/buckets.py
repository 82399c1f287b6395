"""A layer that is compiled ahead for a few token counts, and never again."""

import bisect
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jmoe import _checks
from jmoe.layers.base import BaseMoE
from jmoe.layers.tokens import check_mask


class CompiledLayer:
    """What `MoE.compile` returns. It keeps the weights that the layer had then.

    Attributes:
        buckets: The token counts that have a program, in rising order.
        dtype: That of the tokens.
    """

    def __init__(self, layer: BaseMoE, buckets: Iterable[int], dtype: DTypeLike, stats: bool):
        buckets = list(buckets)
        if not buckets:
            raise ValueError("buckets is empty; it should hold at least one token count")
        for index, tokens in enumerate(buckets):
            _checks.check_count(f"buckets[{index}]", tokens)
        self.buckets = tuple(sorted(set(map(int, buckets))))
        self.dtype = jax.dtypes.canonicalize_dtype(dtype)
        self._hidden_size = layer.config.hidden_size
        self._axes = layer.experts.cut.axes if layer.experts.cut else None
        self._leaves, structure = jax.tree.flatten(layer)

        @jax.jit
        def run(leaves: list[jax.Array], x: jax.Array, mask: jax.Array) -> Any:
            layer = jax.tree.unflatten(structure, leaves)
            return layer(x, mask=mask), layer.router_stats(x, mask=mask) if stats else None

        def program(tokens: int) -> jax.stages.Compiled:
            x = jax.ShapeDtypeStruct((tokens, self._hidden_size), self.dtype)
            mask = jax.ShapeDtypeStruct((tokens,), bool)
            return run.lower(self._leaves, self._place(x), self._place(mask)).compile()

        self._programs = {tokens: program(tokens) for tokens in self.buckets}

    def __call__(self, x: ArrayLike, *, mask: ArrayLike | None = None) -> Any:
        """`[T, H]` to `[T, H]`; if compiled with `stats`, to that and the `RouterStats`.

        `mask` is false for padding. If T is not a bucket, the batch is padded to the next one and
        its result cut back on the host, because on the device each new T would compile.
        """
        rows: Any = x if isinstance(x, jax.Array) else np.asarray(x)
        _checks.check_shape("x", rows.shape, tokens=None, hidden_size=self._hidden_size)
        if jax.dtypes.canonicalize_dtype(rows.dtype) != self.dtype:
            raise TypeError(f"x has dtype {rows.dtype}; the layer was compiled for {self.dtype}")
        tokens = len(rows)
        if tokens > self.buckets[-1]:
            raise ValueError(f"x has {tokens} tokens; the largest bucket is {self.buckets[-1]}")
        real: Any = np.ones(tokens, bool) if mask is None else mask
        real = real if isinstance(real, jax.Array) and real.dtype == bool else np.asarray(real)
        check_mask(real, rows.shape)
        real = real if real.dtype == bool else real != 0

        bucket = self.buckets[bisect.bisect_left(self.buckets, tokens)]
        if padding := bucket - tokens:
            rows, real = np.pad(rows, [(0, padding), (0, 0)]), np.pad(real, (0, padding))
        y, stats = self._programs[bucket](self._leaves, self._place(rows), self._place(real))
        y = self._place(np.asarray(y)[:tokens], to_device=True) if padding else y
        return y if stats is None else (y, stats)

    def _place(self, array: Any, to_device: bool = False) -> Any:
        """On a mesh, tokens are split as the layer splits them, if that is even."""
        if self._axes is None:
            return jax.device_put(array) if to_device else array
        over = self._axes.tokens
        return self._axes.place(array, () if array.shape[0] % self._axes.size(over) else over)
