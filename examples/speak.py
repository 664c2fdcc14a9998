"""Speaks a text into a WAV file with a piper voice, bound once for sentences of any length."""

import argparse
import json
import time
import wave
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from piper.phonemize_espeak import EspeakPhonemizer

from opslib import OpslibError, cl, cpu, interop

VOICES, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
PAUSE_SECONDS = 0.2


class Voice:
    def __init__(self, backend: Any, path: str | None = None) -> None:
        settings = f"{path}.json" if path else hf_hub_download(VOICES, f"{VOICE}.json")
        self.settings = json.loads(Path(settings).read_text(encoding="utf-8"))
        self.path = Path(path or hf_hub_download(VOICES, VOICE))
        self.model = interop.load(self.path).bind(backend, {"batch_size": 1})
        # The state is the seed of the voice's noise, so no two sentences get the same.
        self.state = self.model.new_state()

    def inputs(self, text: str) -> Iterator[dict[str, np.ndarray]]:
        """The model's inputs for each sentence. A padding mark follows every phoneme."""
        numbers, inference = self.settings["phoneme_id_map"], self.settings["inference"]
        scales = np.float32([inference[x] for x in ("noise_scale", "length_scale", "noise_w")])
        for phonemes in filter(
            None, EspeakPhonemizer().phonemize(self.settings["espeak"]["voice"], text)
        ):
            ids = [n for x in ("^", *phonemes) if x in numbers for n in numbers[x] + numbers["_"]]
            ids += numbers["$"]
            given = {
                "input": np.int64([ids]),
                "input_lengths": np.int64([len(ids)]),
                "scales": scales,
                "sid": np.int64([0]),
            }
            yield {name: given[name] for name in self.model.inputs}

    def __call__(self, text: str) -> np.ndarray:
        pause = np.zeros(int(PAUSE_SECONDS * self.settings["audio"]["sample_rate"]), np.float32)
        results = (self.model.run(x, state=self.state)["output"] for x in self.inputs(text))
        return np.concatenate([pause, *(part for x in results for part in (x.ravel(), pause))])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("-o", "--output", type=Path, default=Path("speech.wav"))
    parser.add_argument("--voice", help="a piper .onnx file, with its .onnx.json beside it")
    parser.add_argument("--backend", choices=("cpu", "cl"), default="cpu")
    options = parser.parse_args()
    try:
        voice = Voice(cpu if options.backend == "cpu" else cl, options.voice)
    except (OSError, OpslibError) as error:
        raise SystemExit(f"cannot set up the voice: {error}") from None
    start, rate = time.perf_counter(), voice.settings["audio"]["sample_rate"]
    if not (samples := voice(options.text)).any():
        raise SystemExit("the text has nothing to say")
    try:
        with options.output.open("wb") as stream, wave.open(stream, "wb") as file:
            file.setparams((1, 2, rate, len(samples), "NONE", ""))
            file.writeframes((samples * (32767 / np.abs(samples).max())).astype("<i2").tobytes())
    except OSError as error:
        raise SystemExit(f"cannot write {options.output}: {error.strerror}") from None
    seconds = time.perf_counter() - start
    print(f"{options.output}: {len(samples) / rate:.1f} s of speech in {seconds:.1f} s")


if __name__ == "__main__":
    main()
