"""Exports a language model, its vocabulary and a prompt, for generate.c to run without Python."""

import argparse
import json
import re
import sys
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from opslib import cpu

sys.path.insert(0, str(Path(__file__).parents[1]))

from generate import MODEL, folder_of, prompt_ids
from llama import Array, Llama


class RawLlama(Llama):
    """An export takes the weights as they are, and prepares them for its own target."""

    def prepared(self, weights: dict[str, Array]) -> dict[str, Array]:
        return weights


def token_bytes(tokenizer: Tokenizer, count: int) -> list[bytes]:
    """What each token prints. A character may take several, so decoding one alone would not do."""
    # Byte-level vocabularies write each unprintable byte as a character from 256 on.
    plain = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = (n for n in range(256) if n not in plain)
    byte_of = {chr(n): n for n in plain} | {chr(256 + k): n for k, n in enumerate(others)}
    is_byte_level = "ByteLevel" in json.dumps(json.loads(tokenizer.to_str())["decoder"])
    added = tokenizer.get_added_tokens_decoder()

    def printed(number: int) -> bytes:
        text = tokenizer.id_to_token(number) or ""
        if number in added:
            return b"" if added[number].special else text.encode()
        if is_byte_level:
            return bytes(byte_of[x] for x in text)
        code = re.fullmatch(r"<0x(..)>", text)
        return bytes.fromhex(code[1]) if code else text.replace("\u2581", " ").encode()

    return [printed(number) for number in range(count)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt")
    parser.add_argument("-o", "--output", type=Path, required=True, help="a folder")
    parser.add_argument("--model", default=MODEL, help="a name on Hugging Face, or a folder")
    parser.add_argument("--bits", type=int, choices=(4, 8, 16), default=8)
    parser.add_argument("--target", help="such as neon_dot; by default this CPU's")
    parser.add_argument("--cache", type=int, default=512, help="the tokens that the cache holds")
    options = parser.parse_args()
    folder = folder_of(options.model)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    model = RawLlama(folder, cpu.Backend(threads=1), options.bits, options.cache)
    cpu.export(model.kernel, options.output, model.weights, name="llama", target=options.target)

    def array(name: str, kind: str, items: object) -> str:
        return f"static const {kind} {name}[] = {{{', '.join(map(str, np.ravel(items)))}}};\n"

    tokens = token_bytes(tokenizer, model.config["vocab_size"])
    (options.output / "text.h").write_text(
        f"#define CAPACITY {options.cache}\n"
        + array("prompt", "int64_t", prompt_ids(folder, tokenizer, options.prompt))
        + array("end_tokens", "int64_t", model.config["eos_token_id"])
        + array("token_starts", "int", np.cumsum([0, *map(len, tokens)]))
        + array("token_bytes", "unsigned char", list(b"".join(tokens)))
    )


if __name__ == "__main__":
    main()
