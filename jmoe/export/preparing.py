"""Every layer of a model, repacked and lowered for a device that need not be attached."""

import contextlib

from flax import nnx
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh

from jmoe.backends.protocol import Target
from jmoe.backends.registry import FALLBACK, PROVEN
from jmoe.backends.selection import BackendChoice
from jmoe.layers.experts import RoutedExperts
from jmoe.layers.model import Layer, update_layers
from jmoe.ops.weights import QuantizedWeights


def prepared(
    model: nnx.Module, target: Target, backend: BackendChoice
) -> tuple[nnx.Module, list[str]]:
    """A copy, which shares the arrays that need no repacking; and its accelerator kernels."""

    def prepare(layer: Layer) -> Layer:
        if layer.mesh is not None:
            raise ValueError(
                "a layer is spread over a mesh, and an export runs on one device; "
                "jmoe.MoE.from_weights(layer.config, **layer.weights()) is the layer without it"
            )
        # Whatever backend the layer was told to use may not exist on the target.
        free = layer.prepare(target=target, backend=FALLBACK) if layer.rounding else layer
        return free.portable().prepare(target=target, backend=backend)

    model = update_layers(nnx.clone(model), prepare)
    sets = [node for _, node in nnx.iter_graph(model) if isinstance(node, RoutedExperts)]
    kernels = sorted({s.backend for one in sets if (s := one.fixed_selection)} - set(PROVEN))

    # Weights outside any layer, which the model gives to `grouped_matmul`, follow the layers.
    for _, node in nnx.iter_graph(model):
        weights = node.get_value() if isinstance(node, nnx.Variable) else None
        if not isinstance(weights, QuantizedWeights):
            continue
        if weights.prepared_for is None or weights.prepared_for.target != target:
            node.set_value(weights.prepare(target=target, backend=[*kernels, FALLBACK]))
    return model, kernels


def lowering_for(target: Target) -> contextlib.AbstractContextManager[object]:
    """Tells Pallas which chip a kernel is for; it would ask the attached device."""
    if target.compute_capability:
        from pallas_kernels.gpu.compat import assume_architecture

        return assume_architecture(target.compute_capability)
    if target.generation:
        from pallas_kernels.tpu.chips import CHIPS

        kind = "TPU7x" if target.generation == "v7" else f"TPU {target.generation}"
        device = AbstractDevice(kind, CHIPS[target.generation].cores, "tpu")
        return use_abstract_mesh(AbstractMesh((), (), abstract_device=device))
    return contextlib.nullcontext()
