import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

# A module may import from its own layer and from those before it. A new folder needs a place here.
LAYERS = [
    ["jmoe._config", "jmoe._lazy", "jmoe._math", "jmoe._text"],
    ["jmoe._checks", "jmoe._compat", "jmoe._files", "jmoe.activation", "jmoe.routing"],
    ["jmoe.formats", "pallas_kernels"],
    ["jmoe.backends"],
    ["jmoe.ops"],
    ["jmoe.layers"],
    ["jmoe.checkpoints"],
    ["jmoe.aot", "jmoe.conformance", "jmoe.export", "jmoe.linen", "jmoe.models", "jmoe.serving"],
    ["jmoe.bench"],
    ["jmoe.cli", "jmoe.__main__"],
]
# These two files are only lists of names for users, which load on use. They come after all that
# they offer, so nothing that they offer can take a name from them.
PUBLIC_LISTS = ("jmoe", "jmoe.backends")


def layer(module):
    """Where a module of this project stands in LAYERS."""
    if module in PUBLIC_LISTS:
        return len(LAYERS) - 1
    (index,) = (
        index
        for index, packages in enumerate(LAYERS)
        for package in packages
        if f"{module}.".startswith(f"{package}.")
    )
    return index


def is_module(name):
    path = ROOT.joinpath(*name.split("."))
    return path.stem in {entry.stem for entry in path.parent.glob("*")}


def our_imports():
    """Each importing module, and the module of this project that it takes something from."""
    return {
        (module, name if is_module(name) else source)
        for module, source, name in imports()
        if source.split(".")[0] in ("jmoe", "pallas_kernels")
    }


def modules():
    for path in [*ROOT.glob("jmoe/**/*.py"), *ROOT.glob("pallas_kernels/**/*.py")]:
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        yield module, ast.parse(path.read_text(encoding="utf-8"))


def imports():
    for module, tree in modules():
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                yield from ((module, alias.name, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{module} has a relative import"
                yield from ((module, node.module, f"{node.module}.{a.name}") for a in node.names)


def test_imports_point_one_way():
    ours = our_imports()
    assert len(ours) > 100
    assert {(module, source) for module, source in ours if layer(source) > layer(module)} == set()


def test_kernels_never_import_jmoe():
    sources = {source for module, source in our_imports() if module.startswith("pallas_kernels")}
    assert {source.split(".")[0] for source in sources} == {"pallas_kernels"}


def test_only_the_commands_print():
    printers = {
        module
        for module, tree in modules()
        for node in ast.walk(tree)
        if isinstance(node, ast.Name) and node.id == "print"
    }
    assert printers == {"jmoe.cli.console"}


def test_private_jax_names_stay_in_the_compat_modules():
    users = {module for module, _, name in imports() if name.startswith("jax._src")}
    assert {module for module in users if not module.endswith("compat")} == set()


@pytest.mark.every_jax
def test_importing_and_selecting_load_no_accelerator_code_and_start_no_device():
    script = """if True:
        import sys
        import flax.nnx  # It loads a little of Pallas itself.

        before = set(sys.modules)
        import jmoe
        from jax._src import xla_bridge

        config = jmoe.MoEConfig(hidden_size=64, intermediate_size=64, num_experts=4, top_k=2)
        assert jmoe.select(config, "int4", target="cpu").backend == "native-cpu"
        words = ("pallas", "mosaic", "libtpu", "backends.gpu", "backends.tpu")
        loaded = [name for name in set(sys.modules) - before if any(w in name for w in words)]
        assert not loaded, loaded
        for target in ("cuda-sm90", "tpu-v6e"):
            jmoe.select(config, "int4", target=target)
        assert not xla_bridge.backends_are_initialized()
    """
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True, timeout=120)
