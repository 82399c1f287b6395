"""What a CPU layer is compared with: ONNX Runtime, and the rate at which memory can be read."""

import ctypes
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import jmoe

#: Float32 `[T, H]` tokens to the layer's output.
Peer = Callable[[np.ndarray], object]


def onnx_runtime(layer: jmoe.MoE, accuracy_level: int = 0) -> Peer:
    """The layer's ONNX export. `accuracy_level` 4, the fastest, rounds activations to 8 bits."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "layer.onnx")
        jmoe.export.to_onnx(layer, path)
        model = onnx.load(path, load_external_data=False)
        (qmoe,) = (node for node in model.graph.node if node.op_type == "QMoE")
        qmoe.attribute.append(onnx.helper.make_attribute("accuracy_level", accuracy_level))
        path.write_bytes(model.SerializeToString())
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda x: session.run(None, {"x": x})[0]


def memory_reader(size: int) -> Callable[[int], float]:
    """A function of a number of streams, which reads `size` bytes on all cores and gives GB/s."""
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("read_memory.cc"), Path(folder, "read.so")
        flags = ["-O2", "-march=native", "-shared", "-fPIC"]
        subprocess.run(["c++", *flags, source, "-o", library], check=True)
        read = ctypes.CDLL(library).read_memory
    read.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64]
    parts = np.array_split(np.ones(size, np.uint8), os.cpu_count() or 1)
    pool = ThreadPoolExecutor(len(parts))

    def rate(streams: int) -> float:
        start = time.perf_counter()
        list(pool.map(lambda part: read(part.ctypes.data, len(part) // 64, streams), parts))
        return size / (time.perf_counter() - start) / 1e9

    return rate
