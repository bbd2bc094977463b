"""Runs a Hugging Face model with its linear layers on the server in $GEMMD_SERVER."""

import copy

import torch

import gemmd
import gemmd.torch
from embedding import MODEL, Embedder

SENTENCES = [
    "A graphics card multiplies matrices very quickly.",
    "GPUs are fast at linear algebra.",
    "The soup needs a little more salt.",
]
# Each way to store the weights, and the least cosine between its embeddings and the local ones.
RECIPES: dict[gemmd.Recipe | None, float] = {None: 0.99999, "mxfp8": 0.99, "nvfp4": 0.9}


def main() -> None:
    """Embeds the sentences locally, and then with the weights offloaded in each form."""
    embed = Embedder()
    local_model, expected = embed.model, embed(SENTENCES)

    with gemmd.connect() as gpu:
        for recipe, least in RECIPES.items():
            embed.model = gemmd.torch.offload(copy.deepcopy(local_model), gpu, quantize=recipe)
            layers = sum(isinstance(m, gemmd.torch.RemoteLinear) for m in embed.model.modules())
            cosine = float(torch.cosine_similarity(embed(SENTENCES), expected).min())
            print(f"{recipe or 'float32':8} {layers} layers offloaded, cosine {cosine:.6f}")
            if not cosine > least:
                raise ArithmeticError(f"expected a cosine above {least}")

    print(f"The embeddings of {MODEL} agree with local PyTorch.")


if __name__ == "__main__":
    main()
