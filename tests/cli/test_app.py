"""What happens around every command: help, lists of values, and errors."""

import json
import subprocess
import sys

import pytest
from model_support import MODELS

import jmoe
from jmoe.cli.app import main


@pytest.fixture
def run(capsys):
    def run(*words):
        with pytest.raises(SystemExit) as exit:
            main(list(map(str, words)))
        return exit.value.code, *capsys.readouterr()

    return run


def test_help_the_version_and_usage_errors_do_not_import_jax():
    script = """if True:
        import sys
        from jmoe.cli.app import COMMANDS, main

        lines = {f"{command.__name__} --help": 0 for command in COMMANDS}
        lines |= {"--help": 0, "--version": 0, "generate": 2, "bench --quantize int4 --nope": 2}
        for line, status in lines.items():
            try:
                main(line.split())
            except SystemExit as exit:
                assert exit.code == status, line
            assert not {"jax", "numpy"} & sys.modules.keys(), line
    """
    out = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120)
    assert out.count("Usage: jmoe") > 10
    assert f"jmoe {jmoe.__version__}\n" in out


@pytest.mark.parametrize(
    ("words", "status", "kind", "cause"),
    [
        (["bench", "--nope"], 2, "UsageError", "--nope"),
        (["bench", "--tokens", "0"], 2, "UsageError", "--tokens"),
        (["generate"], 2, "UsageError", "MODEL"),
        (["nope"], 2, "UsageError", "nope"),
        (["backends", "--quantize", "int3"], 1, "ValueError", "format is 'int3'"),
        (["inspect", MODELS], 1, "CheckpointError", "config.json"),
    ],
)
def test_under_json_an_error_is_json(run, words, status, kind, cause):
    found, out, err = run(*words, "--json")
    report = json.loads(out)
    assert (found, report["type"], err) == (status, kind, f"error: {report['error']}\n")
    assert cause in report["error"]
    assert run(*words)[:2] == (status, "")


def test_json_among_the_servers_flags_is_not_ours(run):
    assert run("serve", "model", "--", "stray", "--json")[:2] == (1, "")


@pytest.mark.parametrize("flag", ["--quantize", "--format"])
def test_quantize_takes_one_format_under_either_name(run, tmp_path, monkeypatch, flag):
    """A folder that is named like a format is not taken for a second one."""
    monkeypatch.chdir(tmp_path)
    status, out, _ = run("quantize", MODELS / "olmoe", flag, "int8", "int8-olmoe", "--json")
    report = json.loads(out)
    assert (status, report["out"], report["formats"]["up"]) == (0, "int8-olmoe", "int8")
