"""Writes the tiny models beside this file, and what transformers computes for them in float32.

It needs torch and transformers, and not jmoe. Between them, the configs use every setting that
the decoder reads, each with a value that is not its default.
"""

from pathlib import Path

import safetensors.torch
import tokenizers
import torch
import transformers

COMMON = {
    "vocab_size": 264,  # More than the tokenizer has, as is usual.
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 96,
    "rms_norm_eps": 1e-3,
    "rope_parameters": {"rope_type": "default", "rope_theta": 50.0},
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}
FAMILIES = {
    "granitemoe": {
        "num_local_experts": 4,
        "tie_word_embeddings": True,
        "attention_multiplier": 0.4,
        "embedding_multiplier": 1.5,
        "residual_multiplier": 0.7,
        "logits_scaling": 2.0,
    },
    "qwen3_moe": {
        "num_experts": 4,
        "head_dim": 24,
        "moe_intermediate_size": 32,
        "intermediate_size": 48,
        "mlp_only_layers": [0],
        "norm_topk_prob": True,
    },
    "mixtral": {"num_local_experts": 4, "num_key_value_heads": 1},
    "olmoe": {"num_experts": 4, "attention_bias": True, "clip_qkv": 1.5},
}
TEMPLATE = """\
{{ bos_token }}
{%- for message in messages %}
    {% if not message.content %}{{ raise_exception('a message is empty') }}{% endif %}
{{ message.role }}:{% generation %}{{ message.content | tojson }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}bot:{% endif %}
"""
MESSAGES = [{"role": "system", "content": "<b>"}, {"role": "user", "content": "Où?"}]


def make_tokenizer():
    """A token for each byte, after `<s>`, which starts every text, and `</s>`."""
    alphabet = ["<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    bytewise = tokenizers.Tokenizer(
        tokenizers.models.BPE({t: i for i, t in enumerate(alphabet)}, [])
    )
    bytewise.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = tokenizers.decoders.ByteLevel()
    bytewise.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 0)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bytewise, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


@torch.no_grad()
def write(folder, family, prompt):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **COMMON | FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        spread = weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.3
        weight.normal_(mean=float("norm" in name), std=spread)
    model.to(torch.bfloat16).save_pretrained(folder)

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens = torch.randint(config.vocab_size, (2, 10))
    greedy = model.generate(prompt[None], max_new_tokens=40, do_sample=False, eos_token_id=None)
    expected = {
        "tokens": tokens,
        "logits": model(tokens).logits,
        "prompt": prompt,
        "greedy": greedy[0, len(prompt) :].clone(),
    }
    versions = {"transformers": transformers.__version__}
    safetensors.torch.save_file(expected, folder / "expected.safetensors", versions)


if __name__ == "__main__":
    here, tokenizer = Path(__file__).parent, make_tokenizer()
    tokenizer.save_pretrained(here / "granitemoe")
    chat = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=True)
    for family in FAMILIES:
        write(here / family, family, torch.tensor(chat["input_ids"]))
