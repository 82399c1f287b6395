"""One of two processes that load a layer together: `sharding_process.py PORT INDEX FOLDER`."""

import functools
import json
import sys

import jax
import numpy as np
from jaxlib import _jax

port, index, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
jax.config.update("jax_num_cpu_devices", 2)
# JAX has no setting for this, and would listen on the address of the machine's name.
_jax.make_gloo_tcp_collectives = functools.partial(
    _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
)
jax.distributed.initialize(
    coordinator_address=f"127.0.0.1:{port}",
    coordinator_bind_address=f"127.0.0.1:{port}",
    num_processes=2,
    process_id=index,
    local_device_ids=[0, 1],
    cluster_detection_method="deactivate",
    initialization_timeout=600,
)

import jmoe  # noqa: E402
from jmoe.checkpoints.tensors import Tensor  # noqa: E402

names, read = [], Tensor.read
Tensor.read = lambda tensor: names.append(tensor.name) or read(tensor)

mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("expert", "tensor"))
layer = jmoe.load_layer(folder, mesh=mesh, dtype="float32")
x = np.load(f"{folder}/x.npy")
x = jax.make_array_from_callback(x.shape, jax.NamedSharding(mesh, jax.P("expert")), x.__getitem__)
y = jax.jit(lambda layer, x: layer(x), out_shardings=jax.NamedSharding(mesh, jax.P()))(layer, x)
report = {"read": names, "format": layer.experts.up.get_value().format, "y": np.asarray(y).tolist()}
with open(f"{folder}/{index}.json", "w", encoding="utf-8") as file:
    json.dump(report, file)
