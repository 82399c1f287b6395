"""Describes what jmoe offers its users. Run it at a release, to record what must keep working:

python tests/project/released_interface.py > tests/data/released_interface.json
"""

import dataclasses
import importlib
import inspect
import json

import jax
import numpy as np
import typer
from flax import nnx

import jmoe
from jmoe.cli.app import app

MODULES = ("jmoe", "jmoe.backends", "jmoe.export", "jmoe.models")
#: What the docs describe in modules that have no `__all__`.
DOCUMENTED = {
    "jmoe.backends.tuning": ["choose"],
    "jmoe.linen": ["MoE", "variables"],
    "jmoe.serving.maxtext": ["install"],
    "jmoe.serving.sglang": ["install"],
    "jmoe.serving.tpu_inference": ["install", "register"],
}


def parameters(function):
    """`name`, `*name` if it is keyword-only, and then `=default` if it has one."""
    found = []
    for name, parameter in inspect.signature(function).parameters.items():
        if name.startswith("_") or name == "parent":
            continue
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        found.append("*" * (parameter.kind >= parameter.KEYWORD_ONLY) + name + default)
    return " ".join(text.replace(" ", "") for text in found)


def members(name, kind):
    """Each public method and attribute that the class has from jmoe."""
    found = {}
    if dataclasses.is_dataclass(kind):
        found = {f"{name}.{f.name}": "" for f in dataclasses.fields(kind) if f.name[0] != "_"}
    for base in kind.__mro__:
        for member in vars(base) if base.__module__.startswith("jmoe") else ():
            if member == "__call__" or not member.startswith(("_", "tree_")):
                value = getattr(kind, member)
                found[f"{name}.{member}"] = parameters(value) if inspect.isroutine(value) else ""
    return found


def small_layer():
    config = jmoe.MoEConfig(hidden_size=32, intermediate_size=32, num_experts=2, top_k=1)
    sizes = {"router": (32, 2), "router_bias": (2,), "selection_bias": (2,)}
    sizes |= {"shared_output_gate": (32,)}
    for name in ("gate", "up", "down"):
        sizes |= {name: (2, 32, 32), f"{name}_bias": (2, 32), f"shared_{name}": (32, 32)}
    return jmoe.MoE.from_weights(config, **{k: np.ones(s, np.float32) for k, s in sizes.items()})


def signatures():
    offered = {name: importlib.import_module(name).__all__ for name in MODULES} | DOCUMENTED
    found = {}
    for module, names in offered.items():
        for name in names:
            value = getattr(importlib.import_module(module), name)
            is_protocol = getattr(value, "_is_protocol", False)
            found[f"{module}.{name}"] = (
                parameters(value) if callable(value) and not is_protocol else ""
            )
            if inspect.isclass(value):
                found |= members(f"{module}.{name}", value)
    layer = small_layer()
    found |= members("jmoe.stack()", type(jmoe.stack([layer])))
    return found | members("jmoe.MoE.compile()", type(layer.compile([1])))


def flags():
    root = typer.main.get_command(app)
    context = typer.Context(root)
    commands = {name: root.get_command(context, name) for name in root.list_commands(context)}
    return {
        name: sorted(flag for p in command.params for flag in [*p.opts, *p.secondary_opts])
        for name, command in (commands | {"jmoe": root}).items()
    }


def state_keys():
    floats = small_layer()
    packed = jax.eval_shape(lambda: floats.quantize("nvfp4", method="nearest"))
    modules = {
        "float": floats,
        "quantized": packed,
        "portable": jax.eval_shape(jmoe.MoE.portable, packed),
        "for a TPU": jax.eval_shape(lambda one: one.prepare(target="tpu-v6e"), packed),
        "stack": jax.eval_shape(lambda one: jmoe.stack([one, one]), packed),
    }
    return {
        name: [
            f"{'/'.join(map(str, path))} {'Param' if isinstance(variable, nnx.Param) else 'frozen'}"
            f" {jax.tree_util.keystr(key)} {leaf.dtype}{list(leaf.shape)}"
            for path, variable in nnx.to_flat_state(nnx.state(module))
            for key, leaf in jax.tree.flatten_with_path(variable.get_value())[0]
        ]
        for name, module in modules.items()
    }


if __name__ == "__main__":
    interface = {"signatures": signatures(), "flags": flags(), "state_keys": state_keys()}
    print(json.dumps(interface, indent=1))
