"""Searches Python's standard library by meaning, with the table on the server in $GEMMD_SERVER.

Usage: semantic_search.py [QUERY...]
"""

import importlib
import inspect
import sys

import numpy as np

import gemmd
from embedding import Embedder

MODULES = ("base64", "heapq", "math", "random", "shutil", "statistics", "textwrap", "time")
QUERIES = ["how much space is left on the drive", "mix up a list", "pause for a few seconds"]
HITS = 3


def summaries() -> dict[str, str]:
    """The first line of the documentation of each public function."""
    found = {}
    for module in MODULES:
        for name, function in inspect.getmembers(
            importlib.import_module(module), inspect.isroutine
        ):
            if not name.startswith("_") and (text := inspect.getdoc(function)):
                lines = (line for line in text.splitlines() if line and not line.startswith(name))
                found[f"{module}.{name}"] = next(lines, name)
    return found


def main() -> None:
    """Prints the best matches for each query, and checks them with NumPy."""
    embed = Embedder()
    documents = summaries()
    names, texts = list(documents), sys.argv[1:] or QUERIES
    embeddings, queries = embed(list(documents.values())).numpy(), embed(texts).numpy()

    with gemmd.connect() as gpu:
        table = gpu.put(embeddings)
        # One call: only the best scores come back, and the rest never exist all at once.
        scores, indices = gpu.search(table, queries, HITS, "cosine")

    for text, row_scores, row_indices in zip(texts, scores, indices, strict=True):
        print(text)
        for score, index in zip(row_scores, row_indices, strict=True):
            print(f"  {score:.2f}  {names[index]}: {documents[names[index]]}")

    local = queries @ embeddings.T  # The embeddings have a length of 1.
    np.testing.assert_allclose(scores, -np.sort(-local)[:, :HITS], atol=1e-5)
    np.testing.assert_allclose(scores, np.take_along_axis(local, indices, axis=1), atol=1e-5)
    print(f"The best of {len(names)} functions agree with NumPy.")


if __name__ == "__main__":
    main()
