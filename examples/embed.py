"""Ranks sentences by their similarity to a query, with all-MiniLM-L6-v2 bound once."""

import argparse
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from opslib import DeviceError, Dim, cl, cpu, interop

MODEL = "Xenova/all-MiniLM-L6-v2"
# The model was trained on no more tokens than this, and its own library cuts texts there too.
BATCH, TOKENS = Dim("batch", max=32), Dim("tokens", max=256)

QUERY = "How do I make good coffee at home?"
SENTENCES = [
    "The train to Lyon leaves from platform nine.",
    "Grind the beans just before brewing, and use water that is just off the boil.",
    "Cats sleep for most of the day.",
    "An espresso machine needs descaling every few months.",
    "Tea",
]


class Embedder:
    def __init__(self, backend: Any) -> None:
        self.tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
        self.tokenizer.enable_padding()
        self.tokenizer.enable_truncation(TOKENS.max)
        model = interop.load(hf_hub_download(MODEL, "onnx/model.onnx"))
        self.model = model.bind(backend, {"batch_size": BATCH, "sequence_length": TOKENS})

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """A unit vector for each text."""
        starts = range(0, len(texts), BATCH.max)
        vectors = np.concatenate([self._sums(texts[n : n + BATCH.max]) for n in starts])
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    def _sums(self, texts: Sequence[str]) -> np.ndarray:
        encoded = self.tokenizer.encode_batch(list(texts))
        ids = np.array([text.ids for text in encoded], np.int64)
        mask = np.array([text.attention_mask for text in encoded], np.int64)
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        return (self.model.run(inputs)["last_hidden_state"] * mask[..., None]).sum(axis=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("query", nargs="?", default=QUERY)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--backend", choices=("cpu", "cl"), default="cpu")
    options = parser.parse_args()
    try:
        embed = Embedder(cpu if options.backend == "cpu" else cl)
    except (DeviceError, OSError) as error:
        raise SystemExit(f"cannot set up {MODEL}: {error}") from None
    start = time.perf_counter()
    similarities = embed(options.sentences) @ embed([options.query])[0]
    print(f"{options.query} ({(time.perf_counter() - start) * 1e3:.0f} ms)")
    for position in np.argsort(-similarities):
        print(f"{similarities[position]:6.2f}  {options.sentences[position]}")


if __name__ == "__main__":
    main()
