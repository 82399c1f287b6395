"""What `jmoe` and `jmoe.backends` offer loads on first use, and behaves as if it had not."""

import ast
import importlib
import importlib.metadata
import inspect
import subprocess
import sys
import typing
from pathlib import Path

import pytest
from flax import nnx

import jmoe

PACKAGES = ("jmoe", "jmoe.backends", "jmoe.export", "jmoe.models")
#: Users get these from functions, and never call their constructors.
RETURNED_ONLY = {"CompiledLayer", "Decoder", "MoEStack", "Tokenizer"}


@pytest.mark.parametrize("package", [jmoe, jmoe.backends])
def test_type_checkers_see_the_names_that_load(package):
    tree = ast.parse(Path(package.__file__).read_text(encoding="utf-8"))
    *_, branch = (node for node in tree.body if isinstance(node, ast.If))
    declared = {
        alias.asname: getattr(importlib.import_module(node.module), alias.name)
        for node in branch.body
        for alias in node.names
    }
    assert declared == {name: getattr(package, name) for name in [*package.__all__, *declared]}
    assert all(inspect.ismodule(declared[name]) for name in declared.keys() - package.__all__)
    assert not hasattr(package, "nothing")


def test_the_version_is_the_installed_one():
    assert jmoe.__version__ == importlib.metadata.version("jmoe")


@pytest.mark.every_jax
@pytest.mark.parametrize("imports", ["jax, jmoe", "jmoe, jax, flax"])
def test_names_load_inside_a_trace_and_the_callers_functions_do_not_trace_again(imports):
    script = f"""if True:
        import {imports}

        assert all(name in dir(jmoe) for name in ("MoE", "backends", "export"))
        traces = []
        double = jax.jit(lambda x: traces.append(x.shape) or 2 * x)
        double(1)

        def load(x):
            jmoe.backends.tuning.choose, jmoe.backends.check_backend, jmoe.export.to_onnx
            exec("from jmoe import *", dict())
            return x

        with jax.checking_leaks():
            jax.jit(load)(1)
        assert (double(1), len(traces)) == (2, 1)
    """
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)


def annotations(value):
    """Of a function's public parameters and result, or of a class's public fields and methods."""
    if inspect.isfunction(value := inspect.unwrap(value)):
        hints = typing.get_type_hints(value, localns={"Filter": nnx.filterlib.Filter})
        yield from (hint for name, hint in hints.items() if not name.startswith("_"))
    if not inspect.isclass(value):
        return
    special = {"__call__"} if value.__name__ in RETURNED_ONLY else {"__call__", "__init__"}
    for base in (base for base in value.__mro__ if base.__module__.startswith("jmoe")):
        fields = inspect.get_annotations(base, eval_str=True)
        yield from (hint for name, hint in fields.items() if not name.startswith("_"))
        for name in vars(base):
            if name in special or not name.startswith("_"):
                member = getattr(value, name)
                function = getattr(member, "fget", None) or getattr(member, "__func__", member)
                yield from annotations(function) if inspect.isroutine(function) else ()


def classes_in(hint):
    if inspect.isclass(kind := typing.get_origin(hint) or hint):
        yield kind
    for part in hint if isinstance(hint, list) else typing.get_args(hint):
        yield from classes_in(part)


def test_every_type_that_a_public_signature_names_is_exported():
    packages = [importlib.import_module(name) for name in PACKAGES]
    offered = [getattr(package, name) for package in packages for name in package.__all__]
    offered += [jmoe.linen.MoE, jmoe.linen.variables, jmoe.backends.tuning.choose]
    named = {
        (value.__name__, kind)
        for value in offered
        for hint in annotations(value)
        for kind in classes_in(hint)
        if kind.__module__.startswith("jmoe")
    }
    assert {("stack", jmoe.MoEStack), ("MoE", jmoe.CompiledLayer)} <= named
    assert {(user, kind) for user, kind in named if kind not in offered} == set()
