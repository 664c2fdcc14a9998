"""Answers a prompt with a Llama-style language model, token by token."""

import argparse
import gc
import json
import sys
import time
from pathlib import Path

from huggingface_hub import snapshot_download
from jinja2.sandbox import SandboxedEnvironment
from llama import CacheFullError, Llama
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import opslib

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def folder_of(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    return Path(
        snapshot_download(model, allow_patterns=["*.json", "*.jinja", "model*.safetensors"])
    )


def prompt_ids(folder: Path, tokenizer: Tokenizer, prompt: str) -> list[int]:
    """The prompt as a user's turn, if the model has been trained to chat."""
    settings, file = (
        json.loads((folder / "tokenizer_config.json").read_text()),
        folder / "chat_template.jinja",
    )
    if template := file.read_text() if file.exists() else settings.get("chat_template"):
        chat = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True).from_string(template)
        turns = [{"role": "user", "content": prompt}]
        prompt = chat.render(settings, messages=turns, add_generation_prompt=True)
    return list(tokenizer.encode(prompt, add_special_tokens=not template).ids)


def main() -> None:
    # Setting up makes many objects and little garbage, so collecting would only delay the answer.
    gc.disable()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt")
    parser.add_argument("--model", default=MODEL, help="a name on Hugging Face, or a folder")
    parser.add_argument("--bits", type=int, choices=(4, 8, 16), default=8)
    parser.add_argument("--backend", choices=("cpu", "cl"), default="cpu")
    parser.add_argument("--threads", type=int, help="on cpu; by default one for each core")
    parser.add_argument("--tokens", type=int, default=256, help="the most to generate")
    parser.add_argument("--cache", type=int, default=2048, help="the tokens that the cache holds")
    options = parser.parse_args()
    if min(options.tokens, options.cache) < 1:
        parser.error("--tokens and --cache must be positive")
    try:
        folder = folder_of(options.model)
        tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text(encoding="utf-8"))
        if not (ids := prompt_ids(folder, tokenizer, options.prompt)):
            parser.error("the prompt is empty")
        is_cpu = options.backend == "cpu"
        backend = opslib.cpu.Backend(threads=options.threads) if is_cpu else opslib.cl.Backend()
        model = Llama(folder, backend, options.bits, options.cache)
    except (opslib.DeviceError, KeyError, OSError, ValueError) as error:
        raise SystemExit(f"cannot set up {options.model}: {error}") from None

    ends = model.config["eos_token_id"]
    stream, read, times = DecodeStream(skip_special_tokens=True), len(ids), [time.perf_counter()]
    try:
        for _ in range(options.tokens):
            ids = [int(model(ids).argmax())]
            times.append(time.perf_counter())
            if ids[0] in (ends if isinstance(ends, list) else [ends]):
                break
            print(stream.step(tokenizer, ids[0]) or "", end="", flush=True)
    except CacheFullError as error:
        raise SystemExit(f"\nstopped, since {error}; a larger --cache gives more room") from None
    finally:
        if len(times) > 2:
            rates = read / (times[1] - times[0]), (len(times) - 2) / (times[-1] - times[1])
            print(flush=True)
            print(
                "prompt: {:.0f} tokens/s, answer: {:.1f} tokens/s".format(*rates), file=sys.stderr
            )


if __name__ == "__main__":
    main()
