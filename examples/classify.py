"""Names what is in photos, with ResNet-50 running on opslib."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download
from PIL import Image, ImageOps
from resnet import resnet50
from safetensors import SafetensorError
from safetensors.numpy import load_file

from opslib import DeviceError, TensorInfo, cl, cpu, ops

MODEL = "microsoft/resnet-50"
FILES = ["config.json", "model.safetensors"]
SIZE, SHORT_SIDE = 224, 256
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def read_photo(path: Path) -> np.ndarray:
    """The centre of the photo as it is meant to be seen, normalized as in training."""
    with Image.open(path) as file:
        photo = ImageOps.exif_transpose(file)
    if photo.mode.startswith("I;16"):  # Pillow would clip these to 8 bits, not scale them.
        photo = Image.fromarray((np.asarray(photo) >> 8).astype(np.uint8))
    photo = Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo.convert("RGBA"))
    width, height = (side * SHORT_SIDE // min(photo.size) for side in photo.size)
    left, top = (width - SIZE) // 2, (height - SIZE) // 2
    photo = photo.convert("RGB").resize((width, height), Image.Resampling.BICUBIC)
    pixels = np.asarray(photo.crop((left, top, left + SIZE, top + SIZE)), np.float32)
    return (pixels[None] / 255 - MEAN) / DEVIATION


class Classifier:
    def __init__(self, folder: Path, backend: Any) -> None:
        labels = json.loads((folder / "config.json").read_bytes())["id2label"]
        self.labels = [labels[str(number)] for number in range(len(labels))]
        graph, weights = resnet50(load_file(folder / "model.safetensors"))
        infos = {slot: TensorInfo.of(array) for slot, array in weights.items()}
        image = TensorInfo((1, SIZE, SIZE, 3), "float32")
        self.network = backend.configure(graph, image=image, **infos)
        self.softmax = backend.configure(ops.Softmax(), src=self.network.infos["logits"])
        self.constants = self.network.prepare(**weights)

    def logits(self, image: np.ndarray) -> np.ndarray:
        return self.network(self.constants, image=image)

    def top_five(self, image: np.ndarray) -> list[tuple[float, str]]:
        (chances,) = self.softmax(src=self.logits(image))
        return [(chances[number], self.labels[number]) for number in np.argsort(-chances)[:5]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", nargs="+", type=Path, metavar="PHOTO")
    parser.add_argument(
        "--model",
        type=Path,
        metavar="FOLDER",
        help=f"holds {' and '.join(FILES)} of {MODEL}; by default they come from the hub",
    )
    parser.add_argument("--backend", type=str.lower, choices=["cpu", "cl"], default="cpu")
    parser.add_argument("--threads", type=int, help="for cpu; by default, one for each usable CPU")
    options = parser.parse_args()

    try:
        images = [read_photo(path.expanduser()) for path in options.photos]
        backend = cl.Backend() if options.backend == "cl" else cpu.Backend(threads=options.threads)
        folder = options.model or Path(snapshot_download(MODEL, allow_patterns=FILES))
        classifier = Classifier(folder.expanduser(), backend)
    except (OSError, ValueError, DeviceError, SafetensorError) as error:
        parser.exit(1, f"classify: {error}\n")
    except KeyError as error:
        parser.exit(1, f"classify: the model lacks {error}; it must be laid out like {MODEL}\n")

    classifier.top_five(images[0])  # The first run also starts threads and touches its scratch.
    for path, image in zip(options.photos, images, strict=True):
        start = time.perf_counter()
        best = classifier.top_five(image)
        print(f"{path}: {(time.perf_counter() - start) * 1e3:.1f} ms")
        for chance, label in best:
            print(f"  {chance:6.1%}  {label}")


if __name__ == "__main__":
    main()
