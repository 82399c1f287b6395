import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

# A module may import from its own level and from those before it.
LEVELS = [
    ["pallas_kernels"],
    ["jmoe._text"],
    ["jmoe._checks", "jmoe._compat", "jmoe._config", "jmoe.activation", "jmoe.routing"],
    ["jmoe._files", "jmoe.formats"],
    ["jmoe.backends"],
    ["jmoe.ops"],
    ["jmoe.layers"],
    ["jmoe.checkpoints"],
    ["jmoe"],
]
ON_REQUEST = {("jmoe.backends", "jmoe.conformance")}


def level(module):
    matches = [
        (len(package), index)
        for index, packages in enumerate(LEVELS)
        for package in packages
        if f"{module}.".startswith(f"{package}.")
    ]
    return max(matches)[1] if matches else None


def imports():
    for path in [*ROOT.glob("jmoe/**/*.py"), *ROOT.glob("pallas_kernels/**/*.py")]:
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((module, alias.name, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{module} has a relative import"
                yield from ((module, node.module, f"{node.module}.{a.name}") for a in node.names)


def test_imports_point_one_way():
    ours = [(module, source, name) for module, source, name in imports() if level(name) is not None]
    assert len(ours) > 100
    upward = {(module, source) for module, source, name in ours if level(name) > level(module)}
    assert upward == ON_REQUEST
    for module, _, name in ours:
        assert not name.startswith("pallas_kernels") or level(module) not in (1, 2), module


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
