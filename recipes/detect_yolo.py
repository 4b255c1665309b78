"""Tunes a YOLOv8-style detector from its ONNX export, and scores both files in ONNX Runtime with pycocotools.

The detector is built here in PyTorch, and pretrained briefly on bright, filled shapes. It is then tuned on dark
outlines on stained paper, in images of another shape.

    pip install 'onert-train[onnx]' torch pycocotools
    python -m recipes.detect_yolo FOLDER
"""

import argparse
import contextlib
import io
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from PIL import Image, ImageDraw, ImageOps
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import nn

import onert_train as ot

NAMES = ("disc", "square", "triangle")
SIDE, BINS, STRIDES = 96, 16, (8, 16, 32)
Scene = tuple[Image.Image, Any]  # With rows of class, left, top, right and bottom.


def conv(inputs: int, outputs: int, size: int = 1, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.SiLU())


class C2f(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        half = outputs // 2
        self.first, self.last = conv(inputs, outputs), conv(3 * half, outputs)
        self.inner = nn.Sequential(conv(half, half, 3), conv(half, half, 3))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        a, b = self.first(x).chunk(2, 1)
        return self.last(torch.cat([a, b, b + self.inner(b)], 1))


class Detector(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(conv(3, 8, 3, 2), conv(8, 16, 3, 2))
        self.stages = nn.ModuleList(nn.Sequential(conv(n, 32, 3, 2), C2f(32, 32)) for n in (16, 32, 32))
        self.pooled = conv(64, 32)
        self.ups, self.downs = (nn.ModuleList(C2f(64, 32) for _ in range(2)) for _ in range(2))
        self.shrinks = nn.ModuleList(conv(32, 32, 3, 2) for _ in range(2))
        self.boxes, self.scores = (
            nn.ModuleList(nn.Sequential(conv(32, 32, 3), nn.Conv2d(32, units, 1)) for _ in STRIDES)
            for units in (4 * BINS, len(NAMES))
        )
        for branch in self.scores:
            nn.init.constant_(branch[-1].bias, -4)
        self.mean = nn.Conv2d(BINS, 1, 1, bias=False).requires_grad_(False)
        self.mean.weight.copy_(torch.arange(BINS).view(1, BINS, 1, 1))
        cells = [(x + 0.5, y + 0.5, s) for s in STRIDES for y in range(SIDE // s) for x in range(SIDE // s)]
        self.centres, self.strides = torch.tensor(cells).T.split([2, 1])

    def logits(self, x: torch.Tensor) -> Any:
        x = self.stem(x)
        maps = [x := stage(x) for stage in self.stages]
        maps[2] = self.pooled(torch.cat([x, nn.functional.max_pool2d(x, 5, 1, 2)], 1))
        for at in (1, 0):
            larger = nn.functional.interpolate(maps[at + 1], scale_factor=2.0)
            maps[at] = self.ups[at](torch.cat([larger, maps[at]], 1))
        for at in (0, 1):
            maps[at + 1] = self.downs[at](torch.cat([self.shrinks[at](maps[at]), maps[at + 1]], 1))
        joined = [torch.cat([b(y), s(y)], 1) for b, s, y in zip(self.boxes, self.scores, maps, strict=True)]
        flat = torch.cat([y.view(x.shape[0], 4 * BINS + len(NAMES), -1) for y in joined], 2)
        return flat.split([4 * BINS, len(NAMES)], 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        sides, scores = self.logits(x)
        shares = sides.view(x.shape[0], 4, BINS, -1).transpose(1, 2).softmax(1)
        before, after = self.mean(shares).view(x.shape[0], 4, -1).chunk(2, 1)
        low, high = self.centres - before, self.centres + after
        return torch.cat([torch.cat([(low + high) / 2, high - low], 1) * self.strides, scores.sigmoid()], 1)


def scene(random: np.random.Generator, is_sketch: bool) -> Scene:
    width, height = (160, 120) if is_sketch else (SIDE, SIDE)
    stains = random.integers(*((140, 256) if is_sketch else (0, 90)), (6, 8, 3), np.uint8)
    image, objects = Image.fromarray(stains).resize((width, height)), []
    for corner in random.permutation(4)[: random.integers(1, 4)]:
        room = np.array([width, height]) // 2
        size = (random.uniform(0.45, 0.95, 2) * room.min()).astype(int)
        left, top = room * divmod(corner, 2) + random.integers(0, room - size)
        right, bottom, kind = left + size[0], top + size[1], random.integers(len(NAMES))
        colour = tuple(random.integers(*((0, 90) if is_sketch else (130, 256)), 3).tolist())
        style, draw = (
            {"outline": colour, "width": 4} if is_sketch else {"fill": colour},
            ImageDraw.Draw(image),
        )
        if kind == 2:
            draw.polygon([(left, bottom), (right, bottom), ((left + right) / 2, top)], **style)
        else:
            (draw.rectangle if kind else draw.ellipse)((left, top, right, bottom), **style)
        objects.append([kind, left, top, right + 1, bottom + 1])
    return image, np.array(objects)


def pretrain(path: Path, steps: int) -> None:
    """Trains with a plain rule of its own: the cells near a box's centre stand for it."""
    torch.manual_seed(0)
    net, random = Detector(), np.random.default_rng(0)
    optimizer = torch.optim.AdamW(net.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
    points = (net.centres * net.strides).T.numpy()
    for _ in range(steps):
        images, objects = zip(*(scene(random, False) for _ in range(16)), strict=True)
        labels, distances = np.zeros((16, len(NAMES), len(points))), np.zeros((16, 4, len(points)))
        for at, rows in enumerate(objects):
            for kind, *box in rows:
                sides = np.hstack([points - box[:2], box[2:] - points])
                is_near = sides.min(1) > 0.25 * min(box[2] - box[0], box[3] - box[1])
                labels[at, kind, is_near], distances[at, :, is_near] = 1, sides[is_near]
        labels, distances = torch.tensor(labels).float(), torch.tensor(distances).float() / net.strides
        sides, scores = net.logits(torch.tensor(np.stack(images)).permute(0, 3, 1, 2).contiguous() / 255)
        shares = (1 - (distances[:, :, None] - torch.arange(BINS)[:, None]).abs()).clip(0)
        box_loss = -(sides.view(shares.shape).log_softmax(2) * shares).sum(2).mean(1) * labels.sum(1)
        class_loss = nn.functional.binary_cross_entropy_with_logits(scores, labels, reduction="sum")
        optimizer.zero_grad()
        ((2 * box_loss.sum() + class_loss) / labels.sum()).backward()
        optimizer.step()
        schedule.step()
    torch.onnx.export(net.eval(), torch.zeros(1, 3, SIDE, SIDE), path, opset_version=17, dynamo=False)
    file = onnx.load(path)
    onnx.helper.set_model_props(file, {"names": repr(dict(enumerate(NAMES)))})
    onnx.save(file, path)


def write_data(folder: Path, scenes: list[Scene]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "classes.txt").write_text("\n".join(NAMES))
    for at, (image, rows) in enumerate(scenes):
        image.save(folder / f"{at}.jpg")
        low, high = rows[:, 1:3] / image.size, rows[:, 3:] / image.size
        np.savetxt(folder / f"{at}.txt", np.column_stack([rows[:, 0], (low + high) / 2, high - low]), "%g")


def average_precision(path: Path, scenes: list[Scene]) -> Any:
    """Returns AP and AP50, with the letterbox and the suppression that an application has."""
    session, found, wanted = onnxruntime.InferenceSession(path), [], list[Any]()
    for at, (image, rows) in enumerate(scenes):
        pixels = (
            np.asarray(ImageOps.pad(image, (SIDE, SIDE), Image.Resampling.BILINEAR, (114,) * 3), np.float32)
            / 255
        )
        [y] = session.run(None, {session.get_inputs()[0].name: pixels.transpose(2, 0, 1)[None]})[0]
        scale, kept = max(image.size) / SIDE, list[Any]()
        for cell in y.T[np.argsort(-y[4:].max(0))[:60]]:
            size, kind = cell[2:4] * scale, int(cell[4:].argmax())
            low = (cell[:2] - SIDE / 2) * scale + np.divide(image.size, 2) - size / 2
            shared = (
                np.prod((np.minimum(low + size, a + b) - np.maximum(low, a)).clip(0)) for _, a, b in kept
            )
            others = zip(kept, shared, strict=True)
            if all(k != kind or x <= 0.7 * (size.prod() + b.prod() - x) for (k, _, b), x in others):
                kept.append((kind, low, size))
                found.append([at, *low, *size, cell[4 + kind], kind])
        for kind, left, top, right, bottom in rows.tolist():
            box = {"bbox": [left, top, right - left, bottom - top], "area": 1, "iscrowd": 0}
            wanted.append({"id": len(wanted) + 1, "image_id": at, "category_id": kind, **box})
    with contextlib.redirect_stdout(io.StringIO()):
        truth, ids = COCO(), [{"id": at} for at in range(len(scenes))]
        truth.dataset = {"info": {}, "images": ids, "categories": ids[: len(NAMES)], "annotations": wanted}
        truth.createIndex()
        scores = COCOeval(truth, truth.loadRes(np.array(found)), "bbox")
        scores.evaluate()
        scores.accumulate()
        scores.summarize()
    return scores.stats[:2]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="where the models and the data are written")
    parser.add_argument("--steps", type=int, default=300, help="of pretraining")
    options, random = parser.parse_args(), np.random.default_rng(1)
    data, original, tuned = (options.folder / name for name in ("sketches", "shapes.onnx", "tuned.onnx"))
    train, test = ([scene(random, True) for _ in range(count)] for count in (200, 100))
    write_data(data, train)
    if not original.exists():
        pretrain(original, options.steps)

    ot.finetune(original, data, export=tuned)

    before, after = (average_precision(path, test) for path in (original, tuned))
    print(f"In ONNX Runtime: AP {before[0]:.3f} -> {after[0]:.3f}, AP50 {before[1]:.3f} -> {after[1]:.3f}")
    if after[0] <= before[0]:
        raise SystemExit("The tuned file is no better.")


if __name__ == "__main__":
    main()
