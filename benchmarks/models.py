"""Whole models. Each contender is called as its users call it, with arrays in and arrays out."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from opslib import interop
from .case import Array, ModelCase

# Any .tflite and .onnx files, with an optional vectors/NAME.npz of real inputs for each.
FOLDER = Path(os.environ.get("OPSLIB_MODELS_DIR", Path(__file__).parents[2] / "shared/models"))
BUILT = user_cache_path("opslib-benchmarks")


def cases() -> Iterator[ModelCase]:
    from huggingface_hub import hf_hub_download

    for path in sorted([*FOLDER.glob("*.tflite"), *FOLDER.glob("*.onnx")]):
        yield _case(path.stem, path)
    for name in ("resnet50", "squeezenet", "inception_v2", "shufflenet"):
        yield _case(name, built(name))
    path = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    tokens = np.random.default_rng(0).integers(1000, 30000, (1, 128))
    yield _case("minilm, 128 tokens", path, [tokens, np.ones_like(tokens), np.zeros_like(tokens)])


def resnet50() -> Iterator[ModelCase]:
    yield _case("resnet50 float32", built("resnet50"))
    yield _case("resnet50 int8", built("resnet50_int8"))


def built(name: str) -> Path:
    """An architecture with random weights."""
    import onnx

    from .architectures import save_quantized, with_random_weights

    if not (path := BUILT / f"{name}.onnx").exists():
        BUILT.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".draft.onnx")
        if name.endswith("_int8"):
            save_quantized(built(name.removesuffix("_int8")), draft)
        else:
            onnx.save(with_random_weights(name), draft)
        draft.replace(path)
    return path


def _case(name: str, path: Path, arrays: list[Array] | None = None) -> ModelCase:
    model, vectors = interop.load(path), path.parent / f"vectors/{path.stem}.npz"
    if arrays is None and vectors.exists():
        arrays = [np.load(vectors)["input"][:1]]
    if arrays is None:
        rng, infos = np.random.default_rng(0), [model.infos[slot] for slot in model.inputs]
        arrays = [rng.standard_normal(info.shape).astype(info.dtype) for info in infos]
    inputs = dict(zip(model.inputs, arrays, strict=True))
    if path.suffix == ".onnx":
        from .peers.onnx_runtime import session_for

        expected = session_for(path, 1, optimized=False).run(None, inputs)[0].astype(np.float64)
        share = 0.05 if "int8" in name else 1e-4
        allowed = share * np.ptp(expected), share / 5 * np.ptp(expected)
    else:
        # Rounding differences grow through quantized layers. LiteRT's two paths show how far.
        expected, usual = (_litert_answer(path, inputs, kind) for kind in ("BUILTIN_REF", "AUTO"))
        spread = np.abs(usual - expected)
        floor = 1 if "int8" in name else 1e-4 * np.ptp(expected)
        allowed = 2 * spread.max() + floor, 2 * spread.mean() + floor / 2
    return ModelCase(name, path, inputs, expected, allowed)


def _litert_answer(path: Path, inputs: dict[str, Array], kernels: str) -> Array:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    litert = Interpreter(str(path), experimental_op_resolver_type=OpResolverType[kernels])
    litert.allocate_tensors()
    for details in litert.get_input_details():
        litert.set_tensor(details["index"], inputs[details["name"]])
    litert.invoke()
    return litert.get_tensor(litert.get_output_details()[0]["index"]).astype(np.float64)
