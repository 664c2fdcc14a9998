"""How far a quantized language model's predictions are from those with its own weights."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from tokenizers import Tokenizer

from opslib import cpu
from .case import Array
from .language import CAPACITY, Decoder, FileDecoder, Llama

TOKENS, CONTEXT = 2000, 500


def log_probabilities(decoder: Decoder, token: int) -> Array:
    logits = decoder([token]).astype(np.float64)
    return logits - np.logaddexp.reduce(logits)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.divergence", description=__doc__)
    parser.add_argument("folder", type=Path, help="a Llama model's configuration and safetensors")
    parser.add_argument("--bits", type=int, choices=(4, 8), default=4)
    parser.add_argument("--onnx", type=Path, help="the same model, from ONNX Runtime's builder")
    options = parser.parse_args()
    exact, own = (Llama(options.folder, cpu.Backend(), n, CAPACITY) for n in (16, options.bits))
    decoders: dict[str, Decoder] = {"opslib, the example": own}
    if options.onnx:
        decoders["ONNX Runtime"] = FileDecoder(options.onnx, exact.config, 1, is_ours=False)
    tokenizer = Tokenizer.from_file(str(options.folder / "tokenizer.json"))
    ids = tokenizer.encode(topics["specialnames"]).ids[:TOKENS]
    totals = dict.fromkeys(decoders, 0.0)
    for position, token in enumerate(ids):
        for decoder in (exact, *decoders.values()):
            decoder.length = position % CONTEXT
        expected = log_probabilities(exact, token)
        for name, decoder in decoders.items():
            totals[name] += np.exp(expected) @ (expected - log_probabilities(decoder, token))
    for name, total in totals.items():
        print(f"{name}: mean KL divergence {total / len(ids):.4f} over {len(ids)} tokens")


if __name__ == "__main__":
    main()
