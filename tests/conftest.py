"""Settings for every test: the platform, strict JAX, seeded properties and kernel toolchains."""

import importlib
import os
import tempfile

# JAX reads these when it is imported. Interpreters need the CPU, whatever else is in use.
platforms = (os.environ.get("JAX_PLATFORMS") or "cpu").split(",")
os.environ["JAX_PLATFORMS"] = ",".join(dict.fromkeys([*platforms, "cpu"]))
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Subprocesses share the GPU.
if "tpu" not in platforms:
    # Without these, loading libtpu as a compiler asks a cloud metadata server about the machine.
    os.environ.update(
        TPU_SKIP_MDS_QUERY="1",
        TPU_ACCELERATOR_TYPE="v6e-4",
        TPU_WORKER_HOSTNAMES="localhost",
        TPU_LOG_DIR="disabled",
        ALLOW_MULTIPLE_LIBTPU_LOAD="1",
    )
_cache = tempfile.TemporaryDirectory(prefix="jmoe-cache-")  # Not the user's tuned choices.
os.environ["JMOE_CACHE"] = _cache.name

import hypothesis  # noqa: E402
import jax  # noqa: E402
import pytest  # noqa: E402

jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_numpy_rank_promotion", "raise")
hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=25
)
hypothesis.settings.load_profile("seeded")

TOOLCHAINS = ("cuda", "tpu")
ON_REQUEST = {
    "interpreters": "the conformance suite on the interpreted GPU and TPU kernels",
    "long": "whole sweeps that take minutes, of which a sample runs by default",
    "models": "the tests that download Granite, 2.7 GB",
    "asan": "the CPU kernels under AddressSanitizer",
    "arm": "the CPU kernels for Arm, under qemu-user",
}


def pytest_addoption(parser):
    parser.addoption(
        "--require-toolchain",
        action="append",
        default=[],
        choices=TOOLCHAINS,
        help="fail, rather than skip, the tests that need this compiler if it is missing",
    )
    parser.addoption(
        "--with",
        action="append",
        default=[],
        choices=ON_REQUEST,
        help="; ".join(f"{name}: {what}" for name, what in ON_REQUEST.items()),
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Lets `-m needs_tpu` select on the argument of `toolchain("tpu")`."""
    for item in items:
        for marker in list(item.iter_markers("toolchain")):
            item.add_marker(f"needs_{marker.args[0]}")


@pytest.fixture(autouse=True)
def _skip_optimizing(request):
    marked = request.node.get_closest_marker
    skipped = bool(marked("unoptimized") and not marked("toolchain"))
    jax.config.update("jax_disable_most_optimizations", skipped)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


def pytest_runtest_setup(item):
    if item.get_closest_marker("exhaustive") and not os.environ.get("JMOE_FULL_MATRIX"):
        pytest.skip("needs JMOE_FULL_MATRIX=1")
    for marker in item.iter_markers("on_request"):
        if marker.args[0] not in item.config.getoption("with"):
            pytest.skip(f"needs --with {marker.args[0]}")
    for marker in item.iter_markers("toolchain"):
        (name,) = marker.args
        if reason := importlib.import_module(f"jmoe.aot.{name}").missing_toolchain():
            if name in item.config.getoption("require_toolchain"):
                pytest.fail(f"the {name} toolchain is required: {reason}", pytrace=False)
            pytest.skip(reason)
