import numpy as np
import pytest

from onert_train.metrics.detection import AveragePrecision


@pytest.mark.parametrize("seed", range(3))
def test_ap_agrees_with_pycocotools(seed):
    coco, cocoeval = (pytest.importorskip(f"pycocotools.{name}") for name in ("coco", "cocoeval"))
    random = np.random.default_rng(seed)
    corners = random.uniform(0, 0.4, (12, 8, 2))
    wanted = np.dstack(
        [random.integers(-1, 3, (12, 8)), corners, corners + random.uniform(0.2, 0.5, (12, 8, 2))]
    )
    wanted[0, :, 0] = -1
    found = []
    for boxes, count in zip(wanted, [5, 0, 500, *[20] * 9], strict=True):
        rows = boxes[random.integers(0, 8, count)] + random.normal(0, 0.02, (count, 5))
        rows[:, 0] = np.where(random.random(count) < 0.2, 3, rows[:, 0].round().clip(0))
        found.append(np.column_stack([rows, random.integers(1, 30, count) / 32]))  # With ties.

    def entries(images):
        rows = [(image, *row) for image, each in enumerate(images) for row in each.tolist() if row[0] >= 0]
        return [
            {
                "id": at,
                "image_id": image,
                "category_id": int(number),
                "bbox": [x, y, right - x, bottom - y],
                "area": 1,
                "iscrowd": 0,
                "score": sum(score),
            }
            for at, (image, number, y, x, bottom, right, *score) in enumerate(rows, 1)
        ]

    truth = coco.COCO()
    ids = [{"id": at} for at in range(12)]
    truth.dataset = {"info": {}, "images": ids, "categories": ids[:5], "annotations": entries(wanted)}
    truth.createIndex()
    theirs = cocoeval.COCOeval(truth, truth.loadRes(entries(found)), "bbox")
    theirs.evaluate(), theirs.accumulate(), theirs.summarize()

    ours = AveragePrecision().start()
    ours.add(found[:5], wanted[:5])
    ours.add(found[5:], wanted[5:])
    assert 0.05 < theirs.stats[0] < 0.9
    assert ours.result() == pytest.approx({"AP": theirs.stats[0], "AP50": theirs.stats[1]}, abs=1e-9)
