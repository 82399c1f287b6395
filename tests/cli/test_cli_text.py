"""Text that commands take and print: control characters, lists of formats, and NULs."""

import json
import re

import numpy as np
import pytest
from checkpoint_support import BF16, build, save
from model_support import MODELS

import jmoe
from jmoe.cli import console
from jmoe.cli.app import main

# Sets the window's title, clears the screen through C1's one-byte escape, and reverses the line.
NASTY = "\x1b]0;title\x07\x9b2J\u202e"
SHOWN = r"\x1b]0;title\x07\x9b2J\u202e"
RAW = re.compile("[\x1b\x07\x9b\u202e]")


@pytest.fixture
def run(capsys):
    def run(*words):
        with pytest.raises(SystemExit) as exit:
            main(list(map(str, words)))
        printed = "".join(capsys.readouterr())
        assert not RAW.search(printed)
        return exit.value.code, printed

    return run


def test_a_tensor_name_is_escaped_by_commands_and_by_the_library(run, tmp_path):
    config, tensors, _ = build()
    tensors[f"model.layers.0.mlp.{NASTY}\n.weight"] = np.ones(1, BF16)
    model = save(tmp_path / "model", config, tensors)
    for words in (["inspect"], ["bench"], ["quantize", tmp_path / "out", "--format", "int4"]):
        status, printed = run(words[0], model, *words[1:])
        assert (status, SHOWN in printed) == (1, True)
    with pytest.raises(ValueError, match=re.escape(rf"mlp.{SHOWN}\n.weight")):
        jmoe.load_layer(model)


def test_file_names_and_config_values_are_escaped_in_results(run, tmp_path):
    config, tensors, _ = build()
    model = save(tmp_path / NASTY, {"model_type": NASTY, "text_config": config}, tensors)
    status, printed = run("inspect", model)
    assert (status, printed.count(SHOWN)) == (0, 2)
    assert json.loads(run("inspect", model, "--json")[1])["model_type"] == NASTY
    status, printed = run("quantize", model, model, "--format", "int4")
    assert (status, SHOWN in printed) == (1, True)


def test_an_index_cannot_name_a_shard_with_control_characters(run, tmp_path):
    save(tmp_path, *build()[:2], lambda name: f"{NASTY}.safetensors")
    assert "which has control characters" in run("inspect", tmp_path)[1]


@pytest.mark.parametrize(
    "show",
    [
        console.say,
        console.note,
        lambda text: console.stream(text),
        lambda t: console.print_table([t], [[t]]),
    ],
)
def test_every_way_to_print_escapes(capsys, show):
    show(f"é{NASTY}\udc9b")
    printed = "".join(capsys.readouterr())
    assert rf"é{SHOWN}\udc9b" in printed and not RAW.search(printed)


@pytest.mark.parametrize(
    "command",
    [
        "quantize {model} {out} --format",
        "export {model} {out}.onnx --layer 0 --quantize",
        "generate {model} Hello --quantize",
        "eval {model} --text {model}/config.json --quantize",
        "serve {model} --quantize",
    ],
)
def test_a_projection_cannot_be_given_two_formats(run, tmp_path, command):
    names = {"model": MODELS / "granitemoe", "out": tmp_path / "out"}
    words = [word.format(**names) for word in command.split()]
    status, printed = run(*words, "gate=int2,up=int4,down=int4, gate=int4")
    assert (status, list(tmp_path.iterdir())) == (1, [])
    assert "names gate more than once" in printed


@pytest.mark.parametrize("encoding", ["utf-32", "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"])
def test_eval_refuses_text_with_nuls(run, tmp_path, encoding):
    (text := tmp_path / "text.txt").write_bytes("Straight on, and then left.\n".encode(encoding))
    status, printed = run("eval", MODELS / "granitemoe", "--text", text)
    assert status == 1 and "text.txt holds a NUL" in printed
