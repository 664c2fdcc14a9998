"""Finds the speech in a WAV file with Silero's voice detector, one 32 ms frame at a time."""

import argparse
import wave
from collections.abc import Iterator

import numpy as np

from opslib import OpslibError, cpu, interop

RATE, FRAME, CONTEXT = 16_000, 512, 64
# Speech starts above the first probability, and lasts until one below the second.
START, STOP = 0.5, 0.35


def frames_of(path: str) -> Iterator[np.ndarray]:
    """Mono frames at the detector's rate. The last one is filled up with silence."""
    with wave.open(path) as file:
        if file.getsampwidth() != 2:
            raise wave.Error("its samples must have 16 bits")
        step, number = FRAME * file.getframerate() / RATE, 0
        while data := file.readframes(round((number + 1) * step) - round(number * step)):
            mono = np.frombuffer(data, "<i2").reshape(-1, file.getnchannels()).mean(axis=1) / 32768
            yield np.interp(np.arange(FRAME) * step / FRAME, np.arange(len(mono)), mono, right=0)
            number += 1


def spans_of_speech(model: str, frames: Iterator[np.ndarray]) -> Iterator[tuple[float, float]]:
    window, state = np.zeros((1, CONTEXT + FRAME), np.float32), np.zeros((2, 1, 128), np.float32)
    shapes = {"input": window.shape, "state": state.shape}
    detector = interop.load(model).bind(cpu.Backend(threads=1), shapes, values={"sr": RATE})
    start, now = None, 0.0
    for frame in frames:
        window[0] = np.concatenate([window[0, -CONTEXT:], frame])
        probability, state = detector(window, state)
        if start is None and probability > START:
            start = now
        elif start is not None and probability < STOP:
            yield start, now
            start = None
        now += FRAME / RATE
    if start is not None:
        yield start, now


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="silero_vad.onnx, from github.com/snakers4/silero-vad")
    parser.add_argument("wav")
    options = parser.parse_args()
    try:
        for start, stop in spans_of_speech(options.model, frames_of(options.wav)):
            print(f"speech from {start:.2f} s to {stop:.2f} s", flush=True)
    except (EOFError, wave.Error) as error:
        raise SystemExit(f"{options.wav} is not a usable WAV file: {error}") from None
    except (OpslibError, OSError) as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
