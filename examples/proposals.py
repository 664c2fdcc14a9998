"""Draws the region proposals for a synthetic scene: python examples/proposals.py [OUT.png]

No network is run. Scores and deltas are made up from the known objects, with noise.
"""

import argparse

import numpy as np
from PIL import Image, ImageDraw

from opslib import TensorInfo, cpu, ops

HEIGHT, WIDTH, STRIDE = 416, 640, 16
OBJECTS = {
    "tomato": (50, 60, 190, 200),
    "steelblue": (260, 40, 340, 220),
    "goldenrod": (400, 70, 600, 170),
    "seagreen": (120, 270, 300, 370),
    "orchid": (440, 240, 560, 370),
}


def base_anchors():
    """Three sizes in three shapes, around the middle of the first cell."""
    halves = [(side * r, side / r) for side in (32, 56, 88) for r in (0.7, 1, 1.4)]
    return np.float32([(-x, -y, x, y) for x, y in halves]) + STRIDE / 2


def ious(boxes, others):
    """The IoU of each of ``boxes`` with each of ``others``."""
    low = np.maximum(boxes[:, None, :2], others[:, :2])
    high = np.minimum(boxes[:, None, 2:], others[:, 2:])
    shared = (high - low).clip(0).prod(axis=2)
    first, second = ((x[:, 2:] - x[:, :2]).prod(axis=1) for x in (boxes, others))
    return shared / (first[:, None] + second - shared)


def imitate_network(anchors, objects):
    """Each anchor scores its overlap with the nearest object, and points roughly at that."""
    cells = HEIGHT // STRIDE, WIDTH // STRIDE
    spread = ops.ComputeAnchors(cells, spatial_scale=1 / STRIDE)
    boxes = cpu.configure(spread, src=TensorInfo.of(anchors))(src=anchors)
    overlaps = ious(boxes, objects)
    targets = objects[overlaps.argmax(axis=1)]
    sides, target_sides = (x[:, 2:] - x[:, :2] for x in (boxes, targets))
    shifts = (targets[:, :2] + target_sides / 2 - boxes[:, :2] - sides / 2) / sides
    rng = np.random.default_rng(0)
    deltas = np.hstack([shifts, np.log(target_sides / sides)]) + rng.normal(0, 0.03, boxes.shape)
    scores = overlaps.max(axis=1) + rng.normal(0, 0.03, len(boxes))
    return (x.astype("float32").reshape(1, *cells, -1) for x in (scores, deltas))


def draw(boxes, scores):
    picture = Image.new("RGB", (WIDTH, HEIGHT), "whitesmoke")
    pen = ImageDraw.Draw(picture)
    for color, box in OBJECTS.items():
        pen.ellipse(box, fill=color)
    for box, score in zip(boxes.tolist(), scores, strict=True):
        pen.rectangle(box, outline="black", width=2)
        pen.text((box[0] + 5, box[1] + 4), f"{score:.2f}", fill="black")
    return picture


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", nargs="?", default="proposals.png", help="the picture to write")
    path = parser.parse_args().out

    anchors, objects = base_anchors(), np.float32(list(OBJECTS.values()))
    scores, deltas = imitate_network(anchors, objects)
    inputs = {
        "scores": scores,
        "deltas": deltas,
        "anchors": anchors,
        "image_sizes": np.float32([[HEIGHT, WIDTH]]),
    }
    op = ops.GenerateProposals(1 / STRIDE, pre_nms_limit=300, iou_threshold=0.5, convention="nnapi")
    kernel = cpu.configure(op, **{slot: TensorInfo.of(x) for slot, x in inputs.items()})
    rois, roi_scores, (count,) = kernel(**inputs)

    boxes = rois[:count, 1:]
    draw(boxes, roi_scores[:count]).save(path)
    found = (ious(objects, boxes).max(axis=1) > 0.7).sum()
    print(f"{scores.size} anchors gave {count} proposals, on {found} of {len(objects)} objects")
    print(f"wrote {path}")


if __name__ == "__main__":
    main()
