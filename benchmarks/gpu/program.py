"""What a contender hands over to be timed, and how it is timed."""

import dataclasses
import statistics
import time
from collections.abc import Callable
from typing import Protocol

import jax
import numpy as np


class Output(Protocol):
    """A result that may still be on its way."""

    def block_until_ready(self) -> object: ...

    def __array__(self) -> np.ndarray: ...


#: Starts a batch of calls without waiting, and returns the last call's output.
Batch = Callable[[], Output]


@dataclasses.dataclass(frozen=True)
class Program:
    """A batch that is compiled, but has not yet taken the memory that it runs in.

    Attributes:
        needs: The bytes that loading and running it add to what the process holds.
        load: Takes that memory.
        routed_ahead: Whether the tokens were routed and sorted beforehand, outside the batch.
    """

    needs: int
    load: Callable[[], Batch]
    routed_ahead: bool = False


#: From each call's tokens to the programs that are worth timing. The fastest counts.
Contender = Callable[[list[jax.Array]], list[Program]]


def seconds(batch: Batch) -> float:
    """The median of three bursts of about 15 ms, in each of which the device is never idle."""

    def burst(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            output = batch()
        output.block_until_ready()
        return (time.perf_counter() - start) / count

    count = int(np.clip(0.015 / burst(1), 1, 64))
    return statistics.median(burst(count) for _ in range(3))
