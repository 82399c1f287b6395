"""Every convention in every layout gives exactly the weights that were stored."""

import codecs
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checkpoint_support import (
    BF16,
    E8M0,
    awq,
    build,
    by_layer,
    ct_config,
    ct_integers,
    fp4,
    fp8,
    gptq,
    save,
    unquantized,
    values_of,
)
from flax import nnx

import jmoe
from jmoe.checkpoints.checkpoint import WEIGHT_ONLY, Checkpoint

DEEPSEEK = {"quant_method": "fp8", "weight_block_size": [64, 48]}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "FP8"}


def ct_fp8(strategy, **more):
    return ct_config(type="float", num_bits=8, strategy=strategy, **more)


# By the format that each should load as.
CONVENTIONS = {
    "f16": unquantized(np.float16),
    "fp8-b48x64": fp8(DEEPSEEK, (64, 48), name="weight_scale_inv"),
    "fp8-b48x64-e8m0": fp8(DEEPSEEK, (64, 48), E8M0, name="weight_scale_inv"),
    "fp8-tensor": fp8({"quant_method": "fp8"}, (None, None), shape=lambda *_: ()),
    "fp8-tensor-bf16": fp8(ct_fp8("tensor"), (None, None), BF16, shape=lambda *_: (1,)),
    "fp8-channel-bf16": fp8(ct_fp8("channel"), (1, None), BF16),
    "fp8-g32": fp8(ct_fp8("group", group_size=32), (1, 32)),
    "fp8-b48x64-bf16": fp8(ct_fp8("block", block_structure=[64, 48]), (64, 48), BF16),
    "fp8-channel": fp8(MODELOPT, (1, None), shape=lambda rows, _: (rows,)),
    "fp8": fp8(MODELOPT, (128, 128), shape=lambda rows, columns: (rows, 1, columns, 1)),
    "nvfp4 modelopt": fp4("modelopt", 16),
    "nvfp4": fp4("ct", 16),
    "mxfp4": fp4("ct", 32),
    "mxfp4 gpt-oss": fp4("gpt-oss", 32),
    "int4": ct_integers(4, 32),
    "int4-asym-perm": ct_integers(4, 32, zeros="packed", actorder=True),
    "int4-asym unpacked": ct_integers(4, 32, zeros="bytes", packed=False),
    "int8 unpacked": ct_integers(8, packed=False),
    "int8-asym": ct_integers(8, zeros="bytes"),
    "int2-g16-asym-f16": gptq(2, 16),
    "int4-g64-asym-f16-perm": gptq(4, 64, desc_act=True),
    "int4-asym-f16 version 2": gptq(4, 32, version="gptq_v2"),
    "int8-f16": gptq(8, -1, sym=True),
    "int4-asym-f16 awq": awq(),
}
LAYOUTS = {
    "separate": ("qwen2_moe", False),
    "stacked": ("granitemoe", True),
    "transposed": ("llama4", True),
    "interleaved": ("gpt_oss", True),
}


def assert_loads(folder, expected, layer=0):
    loaded = jmoe.load_layer(folder, layer).weights()
    for name, values in expected.items():
        np.testing.assert_array_equal(values_of(loaded[name]), values, err_msg=name)
    return loaded


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("convention", CONVENTIONS)
def test_any_convention_in_any_layout(tmp_path, convention, layout):
    model_type, stacked = LAYOUTS[layout]
    config, tensors, expected = build(CONVENTIONS[convention], model_type, stacked=stacked)
    down = assert_loads(save(tmp_path, config, tensors, by_layer), expected)["down"]
    if convention == "f16":
        assert down.dtype == np.float16
    else:
        assert down.format == convention.split()[0]


@pytest.mark.every_jax
def test_the_values_decide_about_zero_points_and_order(tmp_path):
    config, tensors, expected = build(gptq(4, 64, desc_act=True))
    config["quantization_config"] |= {"sym": None, "desc_act": False}
    loaded = assert_loads(save(tmp_path, config, tensors), expected)
    assert loaded["down"].format == "int4-g64-asym-f16-perm"

    config, tensors, expected = build(gptq(4, 32))
    config["quantization_config"]["desc_act"] = True
    assert assert_loads(save(tmp_path, config, tensors), expected)["up"].format == "int4-asym-f16"


@pytest.mark.parametrize("tool", ["gptq", "compressed-tensors"])
def test_precision_may_differ_by_projection(tmp_path, tool):
    if tool == "gptq":
        narrow, wide = gptq(2, 16), gptq(8, -1, sym=True)
        override = {"bits": 8, "group_size": -1, "sym": True}
        narrow[0]["dynamic"] = {"-:.*gate$": {}, r"+:.*\.down_proj": override}
    else:
        narrow, wide = ct_integers(4, 32), ct_integers(8, zeros="bytes")
        group = wide[0]["config_groups"]["group_0"] | {"targets": [r"re:.*mlp.*down_proj$"]}
        narrow[0]["config_groups"]["group_1"] = group

    def make(rng, n, k):
        return (wide if k > n else narrow)[1](rng, n, k)

    # The config has the names that the writer saw in memory, and the file has Mixtral's own.
    config, tensors, expected = build((narrow[0], make), "mixtral")
    for new, old in {"block_sparse_moe": "mlp", "w1": "gate_proj", "w2": "down_proj"}.items():
        tensors = {name.replace(old, new): array for name, array in tensors.items()}
    loaded = assert_loads(save(tmp_path, config, tensors), expected)
    assert loaded["down"].format.startswith("int8") and not loaded["up"].format.startswith("int8")


def test_a_quantized_router_and_biases_of_zero(tmp_path):
    convention = awq()
    config, tensors, _ = build(convention, num_experts=8)
    block = "model.layers.0.mlp."
    for name in [name for name in tensors if ".experts.0." in name]:
        tensors |= {name.replace("experts.0", f"experts.{e}"): tensors[name] for e in range(3, 8)}
    router, values = convention[1](np.random.default_rng(1), 8, 64)
    del tensors[f"{block}gate.weight"]
    tensors |= {f"{block}gate.{suffix}": array for suffix, array in router.items()}
    tensors[f"{block}experts.1.down_proj.bias"] = np.zeros(64, np.float16)
    assert "down_bias" not in assert_loads(save(tmp_path, config, tensors), {"router": values.T})


@pytest.mark.parametrize(
    ("convention", "file", "contents"),
    [
        ("nvfp4 modelopt", "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}),
        ("int2-g16-asym-f16", "quantize_config.json", {"bits": 2, "group_size": 16, "sym": False}),
        ("int4-asym-f16 awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32}),
    ],
)
def test_older_tools_put_the_config_in_a_file_of_its_own(tmp_path, convention, file, contents):
    config, tensors, expected = build(CONVENTIONS[convention], quantization_config=None)
    (save(tmp_path, config, tensors) / file).write_text(json.dumps(contents))
    assert_loads(tmp_path, expected)


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model.", ""])
def test_a_wrapped_language_model(tmp_path, prefix):
    text, tensors, expected = build(CONVENTIONS["int4"], "kimi_k2", first_k_dense_replace=0)
    text |= {"n_group": 1, "topk_group": 1}
    tensors = {name.replace("model.", prefix, 1): array for name, array in tensors.items()}
    tensors["vision_tower.layers.0.mlp.fc1.weight"] = tensors["mtp.layers.0.mlp.gate.weight"] = 0.0
    assert_loads(save(tmp_path, {"model_type": "kimi_k25", "text_config": text}, tensors), expected)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(tmp_path, encoding):
    config, tensors, expected = build()
    text = json.dumps(config, indent=2).replace("\n", "\r\n")
    (save(tmp_path, config, tensors) / "config.json").write_bytes(codecs.encode(text, encoding))
    assert_loads(tmp_path, expected)


def test_the_selection_says_when_activation_scales_are_not_used(tmp_path):
    config, tensors, _ = build(CONVENTIONS["nvfp4"])
    assert WEIGHT_ONLY not in str(jmoe.load_layer(save(tmp_path, config, tensors)).selection)
    tensors["model.layers.0.mlp.experts.2.up_proj.input_global_scale"] = np.ones(1, np.float32)
    assert WEIGHT_ONLY in str(jmoe.load_layer(save(tmp_path, config, tensors)).selection)


def shared(width, output_gate=False):
    return jmoe.SharedExpert(intermediate_size=width, output_gate=output_gate)


def sigmoid(**fields):
    return jmoe.Routing(score="sigmoid", **fields)


ALL, PLAIN, UNNORMALIZED = [0, 1, 2, 3], jmoe.Routing(), jmoe.Routing(normalize=False)
V3 = sigmoid(scale=2.5, group_limit=jmoe.GroupLimit(groups=8, keep=4, rank_by=2))


@pytest.mark.parametrize(
    ("model_type", "settings", "layers", "routing", "shared_expert"),
    [
        ("mixtral", {"norm_topk_prob": False}, ALL, PLAIN, None),
        ("granitemoe", {}, ALL, PLAIN, None),
        ("gpt_oss", {}, ALL, PLAIN, None),
        ("olmoe", {}, ALL, UNNORMALIZED, None),
        ("phimoe", {}, ALL, jmoe.Routing(function=jmoe.SparseMixer(jitter=0.01)), None),
        ("qwen2_moe", {"decoder_sparse_step": 2}, [1, 3], UNNORMALIZED, shared(96, True)),
        ("qwen3_moe", {"mlp_only_layers": [2], "norm_topk_prob": True}, [0, 1, 3], PLAIN, None),
        ("qwen3_next", {}, ALL, PLAIN, shared(96, True)),
        ("qwen3_5_moe_text", {}, ALL, PLAIN, shared(96, True)),
        ("deepseek_v2", {"n_group": 4, "topk_group": 1}, ALL, UNNORMALIZED, shared(192)),
        (
            "deepseek_v2",
            {"moe_layer_freq": 2, "n_shared_experts": None},
            [0, 2],
            UNNORMALIZED,
            None,
        ),
        (
            "deepseek_v2",
            {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 1},
            ALL,
            jmoe.Routing(normalize=False, group_limit=jmoe.GroupLimit(groups=4, keep=1)),
            shared(192),
        ),
        ("deepseek_v3", {}, [3], V3, shared(96)),
        ("kimi_k2", {"first_k_dense_replace": 2}, [2, 3], V3, shared(96)),
        ("glm4_moe", {}, [1, 2, 3], sigmoid(), shared(96)),
        (
            "llama4",
            {"interleave_moe_layer_step": 2},
            [1, 3],
            sigmoid(normalize=False, weight_on_input=True),
            shared(96),
        ),
    ],
)
def test_what_each_family_reads_from_its_config(
    tmp_path, model_type, settings, layers, routing, shared_expert
):
    config = build(model_type=model_type, num_experts=16, num_hidden_layers=4, **settings)[0]
    checkpoint = Checkpoint(save(tmp_path, config, {}))
    assert checkpoint.moe_layers == layers
    assert (checkpoint.config.routing, checkpoint.config.shared_expert) == (routing, shared_expert)


def assert_same_state(actual, expected):
    assert nnx.graphdef(actual) == nnx.graphdef(expected)
    jax.tree.map(np.testing.assert_array_equal, nnx.state(actual), nnx.state(expected))


@pytest.mark.parametrize("convention", ["f16", "int4", "nvfp4"])
def test_quantizing_while_loading_is_quantizing_afterwards(tmp_path, convention):
    folder = save(tmp_path, *build(CONVENTIONS[convention], "qwen2_moe")[:2])
    format = {"gate": "int4", "up": "int4", "down": "nvfp4"}
    layer = jmoe.load_layer(folder, quantize=format, dtype=jnp.float32)
    assert_same_state(layer, jmoe.load_layer(folder, dtype=jnp.float32).quantize(format))


@pytest.mark.every_jax
@pytest.mark.parametrize("convention", ["f16", "nvfp4"])
def test_all_layers_as_a_list_or_a_stack(tmp_path, convention):
    config, tensors, expected = build(CONVENTIONS[convention], "qwen2_moe", layers=4)
    folder = save(tmp_path, config | {"mlp_only_layers": [1]}, tensors, by_layer)
    layers = jmoe.load_layers(folder)
    assert len(layers) == 3
    assert_same_state(layers[1], jmoe.load_layer(folder, 2))
    np.testing.assert_array_equal(values_of(layers[2].weights()["down"]), expected["down"])
    assert_same_state(jmoe.load_layers(folder, stacked=True), jmoe.stack(layers))


def test_layers_of_different_formats_are_not_stacked(tmp_path):
    config, tensors, _ = build(CONVENTIONS["int4"], layers=2)
    tensors = {name: array for name, array in tensors.items() if "layers.0" not in name}
    folder = save(tmp_path, config, tensors | build()[1])
    assert len(jmoe.load_layers(folder)) == 2
    assert jmoe.load_layers(folder, stacked=True, quantize="int4").num_layers == 2
    with pytest.raises(ValueError, match=r"layer 1 .*int4.* unlike layer 0.*stacked=False"):
        jmoe.load_layers(folder, stacked=True)
