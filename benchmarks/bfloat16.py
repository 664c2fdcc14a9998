"""BERT-base in bfloat16, with random weights: PyTorch's eager mode against its ONNX export."""

import argparse
import tempfile
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import torch
import transformers

from opslib import cpu, interop
from .timing import median_seconds
from .transformers import export


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.bfloat16", description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--tokens", type=int, nargs="+", default=[128, 384])
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    bert = transformers.BertModel(transformers.BertConfig(), add_pooling_layer=False)
    bert = bert.eval().bfloat16()
    with tempfile.TemporaryDirectory() as folder:
        path, length = Path(folder, "bert.onnx"), torch.export.Dim("tokens", max=512)
        example = {"input_ids": torch.randint(1000, (1, 128))}
        export(bert, example, path, dynamic_shapes={"inputs": ({1: length},)})
        model = interop.load(path)
        print("threads  tokens   opslib ms  PyTorch ms   ratio")
        for threads, tokens in product(options.threads, options.tokens):
            torch.set_num_threads(threads)
            ids = torch.randint(1000, (1, tokens))
            bound = model.bind(cpu.Backend(threads=threads), {"input_ids": (1, tokens)})
            runs = partial(bound, ids.numpy()), partial(bert, ids)
            answers = np.float32(runs[0]()[0]).ravel(), runs[1]()[0].float().ravel()
            assert np.corrcoef(*answers)[0, 1] > 0.999, "the answers differ"
            ours, theirs = (1e3 * x for x in median_seconds(runs))
            print(
                f"{threads:7}{tokens:8}{ours:12.1f}{theirs:12.1f}{theirs / ours:8.2f}", flush=True
            )


if __name__ == "__main__":
    main()
