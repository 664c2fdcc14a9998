"""The examples, run as their users run them."""

import subprocess
import sys
import wave

import classify
import numpy as np
import onnx
import pytest
from PIL import Image
from resnet import BLOCKS, resnet50

from opslib import TensorInfo, cpu, ops
from ..support.exports import linked
from ..support.helpers import ROOT, floats, program, python, shared_file
from ..support.onnx_models import small_cnn

EXAMPLES = ROOT / "examples"


def test_demo():
    assert "All 32 frames match the reference" in python(EXAMPLES / "demo.py")


def test_the_planted_bug_is_found_and_shrunk():
    report = python(EXAMPLES / "find_a_bug.py")
    assert "Found it" in report
    assert "src: TensorInfo((1,), 'float32')" in report


def test_a_c_host_runs_a_kernel_on_its_own_threads():
    program("cc")
    assert python(EXAMPLES / "embedding/c_host.py").count("the same bytes") == 2


@pytest.mark.parametrize(
    ("name", "report"),
    [
        ("numba_loop", "999 calls"),
        ("torch_compile", "batch 4 matches"),
        ("own_formula", "<mish>"),
        pytest.param(
            "own_operator", "ClipNorm: [[3.0, 4.0], [0.0, 2.0], [0.0, 5.0]]", marks=pytest.mark.slow
        ),
        pytest.param("runtime", "batch 16 matches", marks=pytest.mark.slow),
    ],
)
def test_embedding(name, report):
    assert report in python(EXAMPLES / f"embedding/{name}.py")


@pytest.mark.slow
def test_each_dask_worker_configures_once(tmp_path):
    onnx.save(small_cnn(), tmp_path / "model.onnx")
    report = python(EXAMPLES / "embedding/dask_batches.py", tmp_path / "model.onnx")
    assert "32 batches ran on 2 kernels in 2 workers" in report


@pytest.fixture(scope="module")
def photos():
    return shared_file("models/photos")


@pytest.mark.slow
def test_classify_names_real_photos(photos, backend):
    name = "cpu" if isinstance(backend, cpu.Backend) else "cl"
    files = photos / "cat.png", photos / "coffee.png"
    lines = python(EXAMPLES / "classify.py", "--backend", name, *files).splitlines()
    assert len(lines) == 12
    assert lines[0].endswith(" ms")
    assert "cat" in lines[1]
    assert any(word in lines[7] for word in ("espresso", "cup", "coffee"))


@pytest.mark.slow
def test_logits_match_pytorch(photos):
    transformers = pytest.importorskip("transformers", reason="compares with PyTorch's ResNet-50")
    torch = pytest.importorskip("torch")
    folder = classify.Path(
        classify.snapshot_download(classify.MODEL, allow_patterns=classify.FILES)
    )
    theirs = transformers.ResNetForImageClassification.from_pretrained(folder).eval()
    ours = classify.Classifier(folder, cpu.Backend())
    for name in ("cat.png", "coffee.png"):
        image = classify.read_photo(photos / name)
        expected = theirs(torch.from_numpy(image).permute(0, 3, 1, 2)).logits.detach().numpy()
        np.testing.assert_allclose(ours.logits(image), expected, rtol=0, atol=1e-3)


def test_photos_read_the_same_however_they_are_saved(tmp_path):
    grey = np.random.default_rng(0).integers(0, 256, (300, 260), np.uint8)
    clean = Image.fromarray(grey).convert("RGB")
    sideways = Image.Exif()
    sideways[0x0112] = 6
    clean.save(tmp_path / "clean.png")
    clean.convert("RGBA").save(tmp_path / "alpha.png")
    clean.rotate(90, expand=True).save(tmp_path / "sideways.png", exif=sideways)
    Image.fromarray(grey).save(tmp_path / "grey.png")
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    for path in tmp_path.iterdir():
        np.testing.assert_array_equal(
            classify.read_photo(path), classify.read_photo(tmp_path / "clean.png")
        )


def blank_resnet_state():
    state = {
        "classifier.1.weight": np.zeros((1000, 2048), "f"),
        "classifier.1.bias": np.zeros(1000, "f"),
    }

    def conv(name, channels, filters, window):
        state[f"{name}.convolution.weight"] = np.zeros((filters, channels, window, window), "f")
        for part in ("weight", "bias", "running_mean", "running_var"):
            state[f"{name}.normalization.{part}"] = np.ones(filters, "f")

    conv("resnet.embedder.embedder", 3, 64, 7)
    channels = 64
    for stage, blocks in enumerate(BLOCKS):
        width = 64 << stage
        for block in range(blocks):
            name = f"resnet.encoder.stages.{stage}.layers.{block}"
            conv(f"{name}.shortcut", channels, 4 * width, 1)
            conv(f"{name}.layer.0", channels, width, 1)
            conv(f"{name}.layer.1", width, width, 3)
            conv(f"{name}.layer.2", width, 4 * width, 1)
            channels = 4 * width
    return state


@pytest.mark.parametrize("winograd", [True, False])
def test_resnet50_needs_little_more_workspace_than_its_live_tensors(winograd):
    graph, weights = resnet50(blank_resnet_state())
    backend = cpu.Backend(threads=2, winograd=winograd)
    infos = {slot: TensorInfo.of(array) for slot, array in weights.items()}
    network = backend.configure(graph, image=floats(1, 224, 224, 3), **infos)

    nodes = list(graph._resolved(network.infos))
    last_use = {name: n for n, (node, _) in enumerate(nodes) for _, name in node.names}
    alive, peak, scratch = {}, 0, 0
    for n, (node, node_infos) in enumerate(nodes):
        alive[dict(node.names)["dst"]] = node_infos["dst"].nbytes
        peak = max(peak, sum(alive.values()))
        alive = {name: nbytes for name, nbytes in alive.items() if last_use[name] > n}
        if isinstance(node.op, ops.Conv2d):
            scratch = max(scratch, backend.configure(node.op, **node_infos).workspace_size)
    assert network.workspace_size <= 1.3 * peak + scratch
    if not winograd:
        # Unless they are transformed, even the weights that a raw run packs fit in the gaps.
        assert network.workspace_size <= 1.3 * peak


@pytest.mark.slow
def test_embed_ranks_sentences_by_their_meaning():
    _, *ranked = python(EXAMPLES / "embed.py").splitlines()
    assert len(ranked) == 5
    assert "beans" in ranked[0]
    assert all(float(line.split()[0]) < 0.2 for line in ranked if "Lyon" in line or "Cats" in line)


@pytest.mark.slow
def test_generate_answers_and_says_when_its_cache_is_full():
    script, prompt = EXAMPLES / "generate.py", "What is the capital of France?"
    assert "Paris" in python(script, prompt, "--bits", "4", "--tokens", "12")
    done = subprocess.run(
        [sys.executable, script, "Tell me a story.", "--cache", "40"],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert "the cache is full: it holds 40 tokens" in done.stderr


@pytest.mark.slow
def test_an_exported_language_model_says_the_same_from_c_on_arm(tmp_path):
    arguments = "What is the capital of France?", "--bits", "4"
    python(EXAMPLES / "embedding/export_llama.py", *arguments, "--target=neon_i8mm", "-o", tmp_path)
    command = linked(tmp_path, "neon_i8mm", [EXAMPLES / "embedding/generate.c", "llama.o"])
    said = subprocess.check_output([*command, "llama.constants", "12"], cwd=tmp_path, text=True)
    assert "Paris" in said
    assert said == python(EXAMPLES / "generate.py", *arguments, "--tokens", "12")


@pytest.mark.slow
def test_speak_writes_two_sentences_that_the_detector_finds(tmp_path):
    python(EXAMPLES / "speak.py", "Hello there. This is a test.", "-o", path := tmp_path / "a.wav")
    with wave.open(str(path)) as file:
        assert 1.5 < file.getnframes() / file.getframerate() < 5
    spans = python(EXAMPLES / "detect_speech.py", shared_file("zoo/silero_vad.onnx"), path)
    assert spans.count("speech from") == 2
