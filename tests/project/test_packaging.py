"""What a user installs works away from the checkout, and the README is true."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text(encoding="utf-8")


def run(*command, cwd, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        command, cwd=cwd, env=environment | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def install(tmp_path):
    """Installs into a new environment, offline. It borrows our dependencies, but not our jmoe."""
    pytest.importorskip("hatchling")
    pytest.importorskip("pip")
    folder = tmp_path / "environment"
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    def install(*what, **variables):
        pip = [folder / "bin/python", "-m", "pip", "install", "--no-index", "--no-build-isolation"]
        run(*pip, "--no-deps", "--ignore-installed", *what, cwd=tmp_path, **variables)
        return folder / "bin"

    return install


def bench(scripts, cwd):
    """Runs the installed `bench` and `generate`, and returns the folder that its jmoe came from."""
    out = run(scripts / "jmoe", "bench", "--quantize", "bf16", "--tokens", "16", "--json", cwd=cwd)
    (row,) = json.loads(out)["results"]
    assert row["error"] < 1e-2 and row["backend"] == "native-cpu"
    model = ROOT / "tests/data/models/granitemoe"
    out = run(scripts / "jmoe", "generate", model, "Hi", "--max-tokens", "2", "--json", cwd=cwd)
    assert json.loads(out)["backend"] == "native-cpu"
    return imported_from(scripts, cwd)


def imported_from(scripts, cwd):
    find = "import importlib.util; print(importlib.util.find_spec('jmoe').origin)"
    return Path(run(scripts / "python", "-c", find, cwd=cwd).strip()).resolve().parent.parent


@pytest.mark.slow
def test_the_wheel_runs_bench(install, tmp_path):
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    (wheel,) = tmp_path.glob("jmoe-*-py3-none-*.whl")
    assert not wheel.name.endswith("-any.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names if "dist-info" not in name} == {
        "jmoe",
        "pallas_kernels",
    }
    assert {f"jmoe/_configs/{path.name}" for path in ROOT.glob("configs/*")} <= set(names)
    assert bench(install(wheel), tmp_path).is_relative_to(tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")
@pytest.mark.on_request("long")
def test_a_git_url_runs_bench(install, tmp_path):
    assert bench(install(f"git+{ROOT.resolve().as_uri()}"), tmp_path).is_relative_to(tmp_path)


@pytest.mark.slow
def test_an_editable_install_with_no_compiler_uses_the_checkout_and_xla(install, tmp_path):
    # A copy, because such an install replaces the checkout's library.
    copy = tmp_path / "copy"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "tests", "__pycache__"))
    scripts = install("-e", copy, CXX="no-such-compiler")
    assert imported_from(scripts, tmp_path) == copy.resolve()
    out = run(scripts / "jmoe", "backends", "--target", "cpu", "--json", cwd=tmp_path)
    selection = json.loads(out)["results"][0]
    assert selection["backend"] == "xla"
    assert "compiler 'no-such-compiler' did not start" in selection["rejected"]["native-cpu"][0]


@pytest.mark.every_jax
def test_the_readmes_example_runs(capsys, monkeypatch):
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("it went online"))
    (example,) = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
    names = {}
    exec(example, names)
    exact = names["layer"](names["x"])
    assert names["y"].shape == (16, 512)
    assert ((names["y"] - exact) ** 2).sum() < 0.2**2 * (exact**2).sum()
    assert capsys.readouterr().out.endswith("pallas-tpu\n")


def test_ci_runs_both_of_the_readmes_commands_in_new_environments():
    install, test = re.findall(r"```sh\n(.*)\n```", README)
    script = (ROOT / ".ci/run").read_text(encoding="utf-8")
    assert f"{install} || exit\n  rm -r .venv\n  {test} || exit" in script
