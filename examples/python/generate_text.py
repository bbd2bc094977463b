"""Generates text with a model whose weights only the server in $GEMMD_SERVER has.

Usage: generate_text.py [PROMPT]

Give the server the weights first:

    hf download distilbert/distilgpt2 model.safetensors --local-dir weights/distilgpt2
    gemmd --preload weights
"""

import sys

import torch
import transformers
from torch import Tensor

import gemmd
import gemmd.torch

MODEL = "distilbert/distilgpt2"
PROMPT = "The best way to learn a new language is"
NEW_TOKENS = 16
MOST_TOKENS = 128


class Decoder(torch.nn.Module):
    """Takes the tokens that it has not seen, and gives the likeliest one to follow each."""

    def __init__(self, config: transformers.PreTrainedConfig) -> None:
        super().__init__()
        self.model = transformers.GPT2LMHeadModel(config).eval()  # type: ignore[no-untyped-call]
        # Not a StaticCache: with a sliding window it counts in Python, which an export freezes.
        layers = [transformers.StaticLayer(MOST_TOKENS) for _ in range(config.num_hidden_layers)]
        self.cache = transformers.Cache(layers=[*layers])
        heads = config.num_attention_heads
        self.cache.early_initialization(
            1, heads, config.hidden_size // heads, self.model.dtype, self.model.device
        )

    def forward(self, tokens: Tensor) -> Tensor:
        """Only token numbers travel, in either direction."""
        logits: Tensor = self.model(tokens, past_key_values=self.cache).logits
        return logits.argmax(-1)


def main() -> None:
    """Continues the prompt a token at a time, and checks the text against one pass over it all."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    config = transformers.AutoConfig.from_pretrained(MODEL)
    with torch.device("meta"):  # The model has shapes, but no memory.
        decoder, example = Decoder(config), torch.zeros(1, 2, dtype=torch.int64)
    length = torch.export.Dim("length", max=MOST_TOKENS)
    exported = torch.export.export(decoder, (example,), dynamic_shapes=[{1: length}])

    prompt = tokenizer(" ".join(sys.argv[1:]) or PROMPT, return_tensors="pt").input_ids
    with gemmd.connect() as gpu:
        decode = gemmd.torch.load(
            exported, gpu, weights=lambda name: name.replace("model.", "distilgpt2/", 1)
        )
        tokens = [decode(prompt)[:, -1:]]
        with gemmd.torch.report() as report:
            while len(tokens) < NEW_TOKENS:
                tokens.append(decode(tokens[-1]))
        text = torch.cat([prompt, *tokens], dim=1)
        print(tokenizer.decode(text[0]))
        print(f"{report.calls} calls gave the last {NEW_TOKENS - 1} tokens.")

        for array in decode.state.values():  # Empties the cache.
            array[...] = 0
        at_once = decode(text[:, :-1])[:, -NEW_TOKENS:]

    torch.testing.assert_close(torch.cat(tokens, dim=1), at_once)
    print("The tokens agree with those of one pass over the whole text.")


if __name__ == "__main__":
    main()
