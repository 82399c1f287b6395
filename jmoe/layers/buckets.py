"""A layer that is compiled ahead for a few token counts, and never again."""

import bisect
import math
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jmoe import _checks
from jmoe.layers.base import BaseMoE
from jmoe.layers.stats import RouterStats
from jmoe.layers.tokens import check_layer_index, check_mask, check_width


class CompiledLayer:
    """What `compile` returns. It keeps the weights that the layer had then.

    Attributes:
        buckets: The token counts that have a program, in rising order.
        dtype: That of the tokens.
    """

    def __init__(
        self,
        layer: BaseMoE,
        buckets: Iterable[int],
        dtype: DTypeLike | None,
        stats: bool,
        num_layers: int | None = None,
    ):
        """`num_layers` is that of a stack, and None for one layer."""
        buckets, stats = list(buckets), _checks.flag("stats", stats)
        if not buckets:
            raise ValueError("buckets is empty; it should hold at least one token count")
        for index, tokens in enumerate(buckets):
            _checks.check_count(f"buckets[{index}]", tokens)
        self.buckets = tuple(sorted(set(map(int, buckets))))
        self.dtype = jax.dtypes.canonicalize_dtype(layer.config.dtype if dtype is None else dtype)
        self._num_layers = num_layers
        self._hidden_size = layer.config.hidden_size
        self._axes = layer.experts.cut.axes if layer.experts.cut else None
        self._leaves, structure = jax.tree.flatten(layer)

        @jax.jit
        def run(
            leaves: list[jax.Array], x: jax.Array, mask: jax.Array, *index: jax.Array
        ) -> tuple[jax.Array, RouterStats | None]:
            result = jax.tree.unflatten(structure, leaves)(x, *index, mask=mask, return_stats=stats)
            return result if stats else (result, None)

        def program(tokens: int) -> jax.stages.Compiled:
            x = jax.ShapeDtypeStruct((tokens, self._hidden_size), self.dtype)
            mask = jax.ShapeDtypeStruct((tokens,), bool)
            index = self._index(None if num_layers is None else 0)
            return run.lower(self._leaves, self._place(x), self._place(mask), *index).compile()

        self._programs = {tokens: program(tokens) for tokens in self.buckets}

    def __call__(
        self, x: ArrayLike, layer_index: ArrayLike | None = None, *, mask: ArrayLike | None = None
    ) -> Any:
        """`[..., H]` to `[..., H]`; if compiled with `stats`, to that and the `RouterStats`.

        A batch stays on the device only if it is `[T, H]` and T is a bucket. Any other is padded
        to a bucket and cut back on the host, because on the device each new shape would compile.

        Args:
            x: The tokens, of the `dtype` that was compiled for.
            layer_index: For a stack, which layer.
            mask: `[...]`, false for padding.
        """
        rows: Any = x if isinstance(x, jax.Array) else np.asarray(x)
        shape, index = rows.shape, self._index(layer_index)
        check_width(shape, self._hidden_size)
        if jax.dtypes.canonicalize_dtype(rows.dtype) != self.dtype:
            raise TypeError(f"x has dtype {rows.dtype}; the layer was compiled for {self.dtype}")
        tokens = math.prod(shape[:-1])
        if tokens > self.buckets[-1]:
            raise ValueError(f"x has {tokens} tokens; the largest bucket is {self.buckets[-1]}")
        real: Any = np.ones(shape[:-1], bool) if mask is None else mask
        real = real if isinstance(real, jax.Array) and real.dtype == bool else np.asarray(real)
        check_mask(real, rows.shape)
        real = real if real.dtype == bool else real != 0

        bucket = self.buckets[bisect.bisect_left(self.buckets, tokens)]
        if on_host := shape != (bucket, self._hidden_size):
            rows = np.pad(np.asarray(rows).reshape(-1, shape[-1]), [(0, bucket - tokens), (0, 0)])
            real = np.pad(np.asarray(real).reshape(-1), (0, bucket - tokens))
        program = self._programs[bucket]
        y, stats = program(self._leaves, self._place(rows), self._place(real), *index)
        y = self._place(np.asarray(y)[:tokens].reshape(shape), to_device=True) if on_host else y
        return y if stats is None else (y, stats)

    def _index(self, layer_index: ArrayLike | None) -> tuple[np.ndarray, ...]:
        """The programs' last arguments: an int32 for a stack, and nothing for one layer."""
        if self._num_layers is None:
            _checks.check_type("layer_index", layer_index, None)
            return ()
        index = np.asarray(layer_index)
        if index.shape or index.dtype.kind not in "iu":
            raise TypeError(f"layer_index is {layer_index!r}; for a stack it should be an integer")
        check_layer_index(index, self._num_layers)
        return (index.astype(np.int32),)

    def _place(self, array: Any, to_device: bool = False) -> Any:
        """On a mesh, tokens are split as the layer splits them, if that is even."""
        if self._axes is None:
            return jax.device_put(array) if to_device else array
        over = self._axes.tokens
        is_even = array.shape[0] % self._axes.size(over) == 0
        return self._axes.place(array, over if is_even else ())
