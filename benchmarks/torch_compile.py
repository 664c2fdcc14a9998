"""``torch.compile`` with opslib, beside eager mode and Inductor."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
import transformers
from torch import nn

import opslib.interop.torch  # noqa: F401
from .timing import wait_until_idle
from .torch_resnet import resnet
from .transformers import pretrained

ROUNDS = 5
PROMPT, TOKENS, CAPACITY = 16, 32, 256

# Given what runs the model, a job yields a call for each of its requests.
Job = Callable[[Callable], Iterator[Callable[[], torch.Tensor]]]


def repeated(count: int, *shape: int, result: Callable = lambda x: x) -> Job:
    x = torch.randn(shape)
    return lambda run: (lambda: result(run(x)) for _ in range(count))


def sentences(run: Callable) -> Iterator[Callable[[], torch.Tensor]]:
    for length in range(9, 129, 7):
        ids = torch.arange(length)[None] + 1000
        yield lambda ids=ids: run(input_ids=ids, attention_mask=torch.ones_like(ids))[0]


def decoding(model: nn.Module, is_static: bool, run: Callable) -> Iterator[Callable]:
    """The prompt runs in eager mode and is not timed, as in ``generate``."""
    make = transformers.StaticCache if is_static else transformers.DynamicCache
    cache = make(config=model.config, **({"max_cache_len": CAPACITY} if is_static else {}))
    model(input_ids=torch.arange(PROMPT)[None], past_key_values=cache)
    for token in range(TOKENS):
        yield lambda token=token: run(input_ids=torch.tensor([[token]]), past_key_values=cache)[0]


def _distilgpt2(is_static: bool) -> tuple[nn.Module, Job]:
    model = pretrained("distilbert/distilgpt2", "AutoModelForCausalLM")
    return model, partial(decoding, model, is_static)


def _first(results: tuple) -> torch.Tensor:
    return results[0]


CASES: dict[str, Callable[[], tuple[nn.Module, Job]]] = {
    "minilm": lambda: (pretrained("sentence-transformers/all-MiniLM-L6-v2"), sentences),
    "whisper": lambda: (
        pretrained("openai/whisper-tiny").encoder,
        repeated(1, 1, 80, 3000, result=_first),
    ),
    "vit": lambda: (
        pretrained("google/vit-base-patch16-224", "AutoModelForImageClassification"),
        repeated(1, 1, 3, 224, 224, result=_first),
    ),
    "mlp": lambda: (
        nn.Sequential(*(x for _ in range(6) for x in (nn.Linear(2048, 2048), nn.GELU()))),
        repeated(20, 1, 2048),
    ),
    "gpt2-static": partial(_distilgpt2, True),
    "gpt2-growing": partial(_distilgpt2, False),
    "resnet18": lambda: (resnet((2, 2, 2, 2)), repeated(4, 1, 3, 224, 224)),
    "resnet50": lambda: (resnet((3, 4, 6, 3), expansion=4), repeated(2, 1, 3, 224, 224)),
}


def seconds_for(calls: Iterator[Callable]) -> float:
    wait_until_idle()
    total = 0.0
    for call in calls:
        start = time.perf_counter()
        call()
        total += time.perf_counter() - start
    return total


def race(model: nn.Module, job: Job, backends: list[str]) -> list[float]:
    """The median time of the job in eager mode, and then with each backend."""
    torch.compiler.reset()
    runs = [model, *(torch.compile(model, backend=backend) for backend in backends)]
    expected, *others = ([call() for call in job(run)] for run in runs)
    for results in others:
        torch.testing.assert_close(results, expected, rtol=1e-3, atol=2e-3)
    rounds = [[seconds_for(job(run)) for run in runs] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.torch_compile", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--backends", nargs="+", default=["opslib", "inductor"])
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    print(f"{'':14}threads   eager ms", *(f"{name:>9}" for name in options.backends))
    for name in options.cases:
        model, job = CASES[name]()
        for threads in options.threads:
            torch.set_num_threads(threads)
            eager, *others = race(model, job, options.backends)
            ratios = (f"{eager / x:9.2f}" for x in others)
            print(f"{name:14}{threads:7}{eager * 1e3:11.1f}", *ratios, flush=True)


if __name__ == "__main__":
    main()
