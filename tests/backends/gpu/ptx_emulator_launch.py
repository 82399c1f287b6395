"""Makes `plgpu.kernel` compile for a GPU as usual, and then run its PTX on the CPU."""

import contextlib
import os
import re
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from ptx_emulator import Kernel

from jmoe.aot.cuda import compile_for


def compile_kernel(target, call, arguments):
    """The kernel that `call` launches, from what Mosaic dumps while it compiles."""
    with tempfile.TemporaryDirectory() as folder:
        with mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=folder):
            compile_for(target, call, *arguments)
        [ptx], [report], [log] = (
            [path.read_text() for path in Path(folder).glob(f"*.{suffix}")]
            for suffix in ("ptx", "ptxas", "log")
        )
    # The host's code loads pointers from an array of the inputs and then the outputs, and passes
    # on those that the kernel uses, in the order of their first use.
    before, _, after = log.partition("gpu.launch_func")
    host, launch = before.rpartition("IR Dump")[2], after.partition("\n")[0]
    indices = dict(re.findall(r"(%\w+) = llvm.getelementptr %\w+\[(\d+)\]", host))
    loads = dict(re.findall(r"(%\w+) = llvm.load (%\w+)", host))
    blocks, threads, shared = map(int, re.findall(r"(?:in \(|size )%c(\d+)", launch))
    return Kernel(
        ptx=ptx,
        thread_blocks=blocks,
        threads=threads,
        shared_bytes=shared,
        registers=int(re.search(r"Used (\d+) registers", report)[1]),
        parameters=tuple(
            int(indices.get(loads[name], 0)) for name in re.findall(r"(%\w+) : !llvm.ptr", launch)
        ),
    )


@contextlib.contextmanager
def emulated(target, team_size=128):
    """Emulates the kernels that are called inside, and yields a list of their launches.

    A launch is a `Kernel` with its inputs and the types of its outputs. Call kernels outside
    `jax.jit`: a callback would run on one of XLA's threads, which flush subnormals to zero.
    """
    from jax.experimental.pallas import mosaic_gpu as plgpu

    launches, make_kernel = [], plgpu.kernel

    def kernel(body, *, out_type, **options):
        call = make_kernel(body, out_type=out_type, **options)
        out_types, out_tree = jax.tree.flatten(out_type)

        def launch(*arguments):
            compiled = compile_kernel(target, call, arguments)
            inputs = [np.asarray(array) for array in jax.tree.leaves(arguments)]
            launches.append((compiled, inputs, out_types))
            outputs = compiled.run(inputs, out_types, team_size)
            return out_tree.unflatten(map(jax.device_put, outputs))

        return launch

    with mock.patch.object(plgpu, "kernel", kernel):
        yield launches
