"""Published speech and vision models, frame by frame beside their own runtimes."""

import numpy as np
import onnxruntime
import pytest
from ai_edge_litert.interpreter import Interpreter

from opslib import interop
from ..support.helpers import shared_file

pytestmark = pytest.mark.slow

# Each has the range of its first input, the number of frames, and the error allowed as a share of
# an output's range. All inputs but the first are states, which the later outputs replace.
MODELS = {
    "dtln_1.onnx": (0, 2, 300, 1e-4),
    "dtln_1_dynamic_range.tflite": (0, 2, 300, 0.05),
    "face_detection_fused.onnx": (-1, 1, 1, 1e-4),
    "face_detection_sparse.tflite": (-1, 1, 1, 1e-4),
    "gtcrn.onnx": (-1, 1, 300, 1e-4),
    "mnist_lstm_f32.tflite": (-1, 1, 300, 1e-4),
    "selfie_segmentation.tflite": (0, 1, 1, 1e-3),
    "silero_vad.onnx": (-0.3, 0.3, 300, 1e-3),
    "speech_lstm_int8.tflite": (-128, 128, 300, 1 / 255),
    "wake_word.tflite": (-128, 128, 300, 1 / 255),
}


def own_runtime(path):
    if path.suffix == ".onnx":
        session = onnxruntime.InferenceSession(path)
        return lambda inputs: session.run(None, inputs)
    litert = Interpreter(str(path))
    litert.allocate_tensors()

    def run(inputs):
        for x in litert.get_input_details():
            litert.set_tensor(x["index"], inputs[x["name"]])
        litert.invoke()
        return [litert.get_tensor(x["index"]) for x in litert.get_output_details()]

    return run


@pytest.mark.parametrize("name", MODELS)
def test_it_agrees_with_its_own_runtime(backend, name):
    (low, high, frames, share), rng = MODELS[name], np.random.default_rng(0)
    model, theirs = interop.load(path := shared_file(f"zoo/{name}")), own_runtime(path)
    inputs = {
        x: np.zeros(
            [1 if isinstance(n, str) else n for n in model.signature[x].shape],
            model.signature[x].dtype,
        )
        for x in model.inputs
    }
    inputs |= (
        {"input": np.zeros((1, 576), np.float32), "sr": np.array(16000)} if "sr" in inputs else {}
    )
    bound, (first, *states) = model.bind(backend), [x for x in model.inputs if x != "sr"]
    state, their_inputs, pairs = bound.new_state(), dict(inputs), []
    for _ in range(frames):
        inputs[first] = their_inputs[first] = rng.uniform(low, high, inputs[first].shape).astype(
            inputs[first].dtype
        )
        pairs.append(([*bound.run(inputs, state=state).values()], theirs(their_inputs)))
        for given, outputs in zip((inputs, their_inputs), pairs[-1], strict=True):
            given.update(zip(states, outputs[1:], strict=False))
    for n in range(len(model.outputs)):
        ours, expected = (np.float64([pair[side][n] for pair in pairs]) for side in (0, 1))
        spread = 255 if pairs[0][0][n].itemsize == 1 else max(np.ptp(expected), 1e-3)
        assert np.abs(ours - expected).max() <= share * spread
