"""The sentence embeddings that the examples use. The model is downloaded on first use."""

import torch
import transformers

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


class Embedder:
    """Turns sentences into unit vectors."""

    def __init__(self) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        self.model: torch.nn.Module = transformers.AutoModel.from_pretrained(MODEL).eval()

    def __call__(self, sentences: list[str]) -> torch.Tensor:
        """One row for each sentence: the mean over its tokens, normalized."""
        tokens = self.tokenizer(sentences, padding=True, truncation=True, return_tensors="pt")
        with torch.no_grad():
            states = self.model(**tokens).last_hidden_state
        return torch.nn.functional.normalize((states * tokens["attention_mask"][..., None]).sum(1))
