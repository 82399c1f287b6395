"""sglang-jax's real server, started as a user would start it, and asked over HTTP.

The servers compute in float32, where tokens can be compared exactly; one is in bfloat16.
"""

import concurrent.futures
import contextlib
import os
import re
import signal

import numpy as np
import pytest
from qwen3_reference import SIZES, Reference, with_experts_in
from serving_support import need

from benchmarks.sglang_server import Server, write_checkpoint
from jmoe.cli.app import main

need("sglang-jax", "sglang")
pytestmark = pytest.mark.slow

COMMON = "--dtype float32 --max-running-requests 8 --precompile-bs-paddings 8"
SHARDS = "--tp-size 2 --ep-size 2"
ONE_PROCESS = "--enable-single-process"  # It imports the stack once, and not three times.
ALONE = f"{ONE_PROCESS} --disable-overlap-schedule"  # Without jmoe, overlap has a race on a CPU.
# The options of `jmoe serve`, or None for sglang-jax alone; then the server's flags.
SERVERS = {
    "plain": (None, ALONE),
    "float": ("", ONE_PROCESS),
    "float in shards": ("", f"{SHARDS} {ONE_PROCESS}"),
    "int4": ("--quantize int4", ""),
    "nvfp4 in shards": ("--quantize nvfp4", f"{SHARDS} {ONE_PROCESS}"),
}
FULL = {
    "plain in shards": (None, f"{SHARDS} {ALONE}"),
    "int4 split by width": ("--quantize int4", f"--tp-size 2 {ONE_PROCESS}"),
    "nvfp4 checkpoint": ("", ONE_PROCESS),
    "int4 in bfloat16": ("--quantize int4", "--dtype bfloat16"),
}
if os.environ.get("JMOE_FULL_MATRIX"):
    SERVERS |= FULL
PROMPTS = [np.random.default_rng(n).integers(256, size=n).tolist() for n in (1, 7, 40)]
COUNT = 12


def cases(*names):
    skip = pytest.mark.skip(reason="needs JMOE_FULL_MATRIX=1")
    return [pytest.param(name, marks=() if name in SERVERS else skip) for name in names]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("sglang")


@pytest.fixture(scope="module")
def tensors(folder):
    return write_checkpoint(folder / "float", **SIZES)


@pytest.fixture(scope="module")
def servers(folder, tensors):
    """All start together, since most of their time goes on importing and compiling."""
    if "nvfp4 checkpoint" in SERVERS:
        with pytest.raises(SystemExit, match="0"):
            main(["quantize", str(folder / "float"), str(folder / "nvfp4"), "--format", "nvfp4"])
    with contextlib.ExitStack() as stack:
        started = {}
        for name, (options, flags) in SERVERS.items():
            server = Server(
                folder / ("nvfp4" if "checkpoint" in name else "float"),
                folder / f"{name}.log",
                None if options is None else options.split(),
                f"{COMMON} {flags}".split(),
                {
                    "JAX_NUM_CPU_DEVICES": "2" if "--tp-size 2" in flags else "1",
                    "JAX_DUMP_IR_TO": str(folder / f"{name} programs"),
                },
            )
            started[name] = stack.enter_context(server)
        yield started


@pytest.fixture(scope="module")
def answers(servers):
    def ask(name):
        answer = servers[name].generate(PROMPTS, COUNT)
        if name != "int4":  # Which has more to do. An idle server takes a whole core.
            servers[name].stop()
        return answer

    with concurrent.futures.ThreadPoolExecutor(len(servers)) as pool:
        yield {name: pool.submit(ask, name) for name in servers}


def programs(folder, name):
    """The StableHLO of each program of the whole model that this server has compiled."""
    texts = [path.read_text() for path in (folder / f"{name} programs").glob("*_run_model_*")]
    assert len(texts) >= 2  # Prefill and decode.
    return texts


def expert_arguments(program):
    """The element types of the program's arguments that have a matrix for each expert."""
    signature = re.search(r"func\.func public @main\((.*)\) ->", program)[1]
    return re.findall(rf"tensor<(?:{SIZES['experts']}|16)x\d+x\d+x([a-z]\w*)>", signature)


def greedy(tensors):
    return [Reference(tensors).generate(prompt, COUNT) for prompt in PROMPTS]


@pytest.mark.parametrize("name", cases("plain", "plain in shards"))
def test_the_reference_is_what_the_server_computes_alone(answers, folder, tensors, name):
    assert answers[name].result() == greedy(tensors)
    for program in programs(folder, name):
        assert "@forward_on_mesh" not in program and "@gmm" in program
        assert expert_arguments(program) == ["f32"] * 6


@pytest.mark.parametrize("name", cases("float", "float in shards"))
def test_jmoe_gives_the_same_tokens_as_the_server_alone(answers, servers, folder, name):
    assert answers[name].result() == answers["plain"].result()
    for program in programs(folder, name):
        assert "@forward_on_mesh" in program and "@gmm" not in program
        assert f"mhlo.num_partitions = {2 if 'shards' in name else 1} " in program
    assert servers[name].log.read_text().count("jmoe computes the experts of 2 layers") == 1


@pytest.mark.parametrize(
    "name",
    cases("int4", "nvfp4 in shards", "int4 split by width", "nvfp4 checkpoint"),
)
def test_quantized_experts_give_the_reference_tokens_and_stay_packed(
    answers, servers, folder, tensors, name
):
    format = name.split()[0]
    assert answers[name].result() == greedy(with_experts_in(format, tensors))
    assert answers[name].result() != answers["plain"].result()
    for program in programs(folder, name):
        scales = {"int4": "bf16", "nvfp4": "ui8"}[format]
        assert sorted(expert_arguments(program)) == sorted([scales, "ui32"] * 6)
    held = re.search(rf"held in {format} \((\d+) bytes", servers[name].log.read_text())
    weights = sum(t.size for key, t in tensors.items() if ".experts." in key)
    assert 8 * int(held[1]) / weights == pytest.approx(4.5, abs=0.02)


@pytest.mark.parametrize("name", cases("int4 in bfloat16"))
def test_in_bfloat16_tokens_are_the_best_but_for_rounding(answers, tensors, name):
    reference = Reference(with_experts_in("int4", tensors))
    ranks = []
    for prompt, answer in zip(PROMPTS, answers[name].result(), strict=True):
        logits = reference.logits(prompt + answer)[len(prompt) - 1 : -1]
        ranks += [(row > row[token]).sum() for row, token in zip(logits, answer, strict=True)]
    assert np.mean(np.equal(ranks, 0)) >= 0.9  # Rounding may also send a token to another expert.


def test_32_concurrent_requests_of_mixed_lengths_complete_with_no_new_program(
    answers, servers, folder, tensors
):
    answers["int4"].result()
    compiled = len(programs(folder, "int4"))
    rng = np.random.default_rng(0)
    prompts = [rng.integers(256, size=n).tolist() for n in rng.integers(1, 100, size=32)]
    counts = rng.integers(1, 17, size=32).tolist()
    with concurrent.futures.ThreadPoolExecutor(32) as pool:
        replies = list(pool.map(servers["int4"].generate, prompts, counts))
    reference = Reference(with_experts_in("int4", tensors))
    for prompt, count, reply in zip(prompts, counts, replies, strict=True):
        assert len(reply) == count
        assert reference.logits(prompt + reply)[len(prompt) - 1 : -1].argmax(1).tolist() == reply
    assert len(programs(folder, "int4")) == compiled


def test_it_listens_on_loopback_alone_and_stops_with_all_its_processes(answers, servers):
    import psutil

    answers["int4"].result()
    server = servers["int4"]
    parent = psutil.Process(server.process.pid)
    family = [parent, *parent.children(recursive=True)]
    assert len(family) >= 3
    listening = [c.laddr for p in family for c in p.net_connections() if c.status == "LISTEN"]
    assert listening == [("127.0.0.1", server.port)]
    parent.send_signal(signal.SIGTERM)
    alive = psutil.wait_procs(family, timeout=30)[1]
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
