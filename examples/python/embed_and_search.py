"""Embeds sentences and searches them, both on the server in $GEMMD_SERVER.

Usage: embed_and_search.py [QUERY...]
"""

import sys
from collections.abc import Callable

import torch
import transformers
from torch import Tensor

import gemmd
import gemmd.torch
from embedding import MODEL

DOCUMENTS = [
    "A graphics card multiplies matrices very quickly.",
    "Simmer the soup for an hour, and salt it at the end.",
    "The last train leaves the station just before midnight.",
    "Tomato plants want full sun and steady watering.",
    "Keep a copy of your files in another building.",
    "A violin has four strings, tuned in fifths.",
]
QUERIES = ["how do I back up my data", "growing vegetables", "fast linear algebra"]


def main() -> None:
    """Prints the best document for each query, and checks it with local PyTorch."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModel.from_pretrained(MODEL).eval()

    def pooled(ids: Tensor, mask: Tensor) -> Tensor:
        states = model(ids, attention_mask=mask).last_hidden_state
        return torch.nn.functional.normalize((states * mask[..., None]).sum(1))

    @torch.no_grad()
    def embed(sentences: list[str], encode: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        # Each shape is a program, so padding keeps their number small.
        tokens = tokenizer(
            sentences, padding=True, truncation=True, pad_to_multiple_of=16, return_tensors="pt"
        )
        return encode(tokens.input_ids, tokens.attention_mask)

    queries = sys.argv[1:] or QUERIES
    with gemmd.connect() as gpu:
        remote = torch.compile(pooled, backend=gemmd.torch.backend(gpu))
        table = gpu.put(embed(DOCUMENTS, remote))
        with gemmd.torch.report() as report:
            embedded = embed(queries, remote)
        scores, indices = gpu.search(table, embedded, 1)

    for query, (score,), (index,) in zip(queries, scores, indices, strict=True):
        print(f"{query}\n  {score:.2f}  {DOCUMENTS[index]}")
    print(f"Embedding the queries took:\n{report}")

    best = (embed(queries, pooled) @ embed(DOCUMENTS, pooled).T).topk(1)
    torch.testing.assert_close(torch.from_numpy(scores), best.values, atol=1e-4, rtol=0)
    torch.testing.assert_close(torch.from_numpy(indices), best.indices)
    print("The results agree with local PyTorch.")


if __name__ == "__main__":
    main()
