"""Tiny Hugging Face networks with random weights, and inputs for them."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

WORDS = 50
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "vocab_size": WORDS,
}
_DECODER = {**SIZES, "num_key_value_heads": 2, "use_cache": False}
_NO_SPECIAL_TOKENS = {"bos_token_id": None, "eos_token_id": None}
_CLASSES = {
    "bert": ("BertModel", SIZES),
    "gpt2": ("GPT2LMHeadModel", {**SIZES, **_NO_SPECIAL_TOKENS, "use_cache": False}),
    "llama": ("LlamaForCausalLM", _DECODER),
    "mistral": ("MistralForCausalLM", {**_DECODER, "sliding_window": 3}),
    "mixtral": ("MixtralForCausalLM", {**_DECODER, "num_local_experts": 4}),
    "phimoe": ("PhimoeForCausalLM", {**_DECODER, "num_local_experts": 4}),  # It routes by argmax.
    "t5": (
        "T5ForConditionalGeneration",
        {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "vocab_size": WORDS}
        | {"use_cache": False},
    ),
    "vit": ("ViTModel", {**SIZES, "image_size": 8, "patch_size": 4}),
}
NAMES = list(_CLASSES)


def network(name, **changes):
    """No bias is zero and no gain is one, so that leaving one out would show."""
    class_name, settings = _CLASSES[name]
    kind = getattr(transformers, class_name)
    model = kind(kind.config_class(**settings | changes)).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def inputs(name, batch=2, length=7):
    if name == "vit":
        return {"pixel_values": torch.randn(batch, 3, 8, 8)}
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[1:, -2:] = 0
    given = {"input_ids": torch.randint(WORDS, (batch, length)), "attention_mask": mask}
    return given | ({"decoder_input_ids": torch.randint(WORDS, (batch, 3))} if name == "t5" else {})
