import importlib
import sys
import tomllib
from pathlib import Path

import pytest
from layer_support import H, assert_close, config, make_layer, normal

import jmoe
from jmoe.backends import check_backend, registry

pytestmark = pytest.mark.unoptimized

EXAMPLE = Path(__file__).parents[2] / "examples" / "abacus"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts entry points where `pip install` would."""

    def forget():
        registry._sources.cache_clear()
        registry._load.cache_clear()

    def install(points):
        info = tmp_path / "plugin-0.1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text("Name: plugin\nVersion: 0.1\n")
        lines = [f"{name} = {value}" for name, value in points.items()]
        (info / "entry_points.txt").write_text("\n".join(["[jmoe.backends]", *lines]))
        monkeypatch.syspath_prepend(tmp_path)
        importlib.invalidate_caches()
        forget()

    yield install
    forget()


@pytest.fixture
def abacus(install, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    install(project["entry-points"]["jmoe.backends"])


def test_the_example_registers_itself_for_its_own_device(abacus):
    assert jmoe.select(config(), "int8", target="abacus-1").backend == "abacus"
    assert jmoe.select(config(), "int8", target="cpu").backend == "native-cpu"
    declined = jmoe.select(config(hidden_size=2**15), "int4", target="abacus-1")
    assert declined.rejected["abacus"] == (
        "does not support int4 elements",
        "holds rows of at most 16384 inputs, and these have 32768",
    )


def test_a_layer_for_another_platform_raises_unless_it_is_interpreted(abacus):
    layer, x = make_layer().quantize("int8"), normal(0, 3, H)
    with pytest.raises(RuntimeError, match=r"abacus on abacus-1, and cannot run on cpu.*prepare"):
        layer.prepare(target="abacus-1")(x)
    interpreted = layer.prepare(target="abacus-1", interpret=True)
    assert interpreted.selection.backend == "abacus"
    assert_close(interpreted(x), layer(x))


@pytest.mark.slow
@pytest.mark.on_request("long")
def test_the_example_conforms(abacus):
    results = check_backend(
        "abacus", target="abacus-1", interpret=True, formats=["int8"], dtypes=["float32"]
    )
    declined = [result for result in results if result.status != "passed"]
    assert len(results) - len(declined) > 20
    assert all("elements" in result.detail for result in declined)  # Cases that mix in int4 or fp8.


def test_a_plugin_that_fails_to_load_is_a_reason(install, tmp_path, monkeypatch):
    (tmp_path / "exploding.py").write_text("raise OSError('libabacus.so is missing')")
    monkeypatch.syspath_prepend(EXAMPLE)
    install({"exploding": "exploding:B", "misnamed": "jmoe_abacus:BACKEND", "xla": "exploding:B"})
    selection = jmoe.select(config(), "int4", target="cpu")
    assert selection.backend == "native-cpu"
    assert selection.rejected["exploding"] == ("failed to load: OSError: libabacus.so is missing",)
    assert "named 'misnamed', but it is 'abacus'" in selection.rejected["misnamed"][0]


def test_a_kernel_module_that_fails_to_import_is_a_reason(install, monkeypatch):
    monkeypatch.setitem(sys.modules, "jmoe.backends.tpu", None)
    install({})
    selection = jmoe.select(config(), "int4", target="tpu-v6e")
    assert selection.backend == "xla"
    assert "failed to load: ModuleNotFoundError" in selection.rejected["pallas-tpu"][0]
