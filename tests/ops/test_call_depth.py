"""How many of jmoe's frames lie between a caller and a kernel, which is what a traceback shows."""

import inspect
from pathlib import Path

import numpy as np
import pytest
from layer_support import H, make_layer, normal

import jmoe
from jmoe.backends import tuning
from jmoe.backends.cpu import NativeBackend
from jmoe.backends.xla import XlaBackend

PACKAGE = Path(jmoe.__file__).parent


class Reached(Exception):
    pass


def frames_to_the_kernel(monkeypatch, call):
    """The frames down to the backend's own method, which is the last."""
    frames = []

    def kernel(*arguments):
        for frame in reversed(inspect.stack(0)):
            if (path := Path(frame.filename)).is_relative_to(PACKAGE):
                frames.append(f"{path.relative_to(PACKAGE).as_posix()}:{frame.function}")
        raise Reached

    for backend in (NativeBackend, XlaBackend):
        monkeypatch.setattr(backend, "run_experts", kernel)
        monkeypatch.setattr(backend, "grouped_matmul", kernel)
    with tuning.trying({}), pytest.raises(Reached):  # A trial uses no cached trace.
        call()
    return [*frames, "the backend's method"]


def test_a_layer_reaches_its_kernel_in_nine_frames(monkeypatch):
    layer, x = make_layer(), normal(0, 3, H)
    frames = frames_to_the_kernel(monkeypatch, lambda: layer(x))
    assert frames[0].endswith(":__call__")
    assert len(frames) <= 9, frames


def test_grouped_matmul_reaches_its_kernel_in_nine_frames(monkeypatch):
    x, w = np.ones((3, 8), np.float32), np.ones((2, 8, 8), np.float32)
    frames = frames_to_the_kernel(monkeypatch, lambda: jmoe.grouped_matmul(x, w, [1, 2]))
    assert frames[0] == "ops/matmul.py:grouped_matmul"
    assert len(frames) <= 9, frames
