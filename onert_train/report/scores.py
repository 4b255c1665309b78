"""The scores before and after, and how any score is written."""

from __future__ import annotations

from math import isfinite, isnan

from onert_train.ir.text import shortened
from onert_train.metrics.streaming import higher_is_better, is_share
from onert_train.report.markup import Html, section, tag
from onert_train.report.run import Run

_SPELLINGS = {
    "auc": "AUC",
    "iou": "IoU",
    "mae": "MAE",
    "mse": "MSE",
    "rmse": "RMSE",
    "r2": "R\N{SUPERSCRIPT TWO}",
}


def score_label(name: str) -> str:
    words = " ".join(_SPELLINGS.get(word, word) for word in shortened(name).split("_"))
    return words[:1].upper() + words[1:]


def score_text(name: str, value: float) -> str:
    if not isfinite(value):
        return "NaN" if isnan(value) else str(value).replace("inf", "\N{INFINITY}")
    return f"{value:.2%}" if is_share(name) else f"{value:#.4g}".rstrip(".")


def comparison(run: Run) -> str:
    tiles = [_tile(run, name, after) for name, after in run.after.items()]
    return section("Before and after", run.subject, tag("dl", *tiles, class_="tiles")) if tiles else ""


def _tile(run: Run, name: str, after: float) -> Html:
    parts: list[str] = [tag("dt", score_label(name)), tag("dd", score_text(name, after), class_="after")]
    if (before := run.before.get(name)) is not None:
        parts += [tag("dd", f"from {score_text(name, before)}"), _change(run, name, before, after)]
    return tag("div", *parts)


def _change(run: Run, name: str, before: float, after: float) -> str:
    if not isfinite(after):
        return tag("dd", "not finite", class_="worse")
    if not isfinite(before):
        return ""
    if score_text(name, before) == score_text(name, after):
        return tag("dd", "no change")
    gap = abs(after - before)
    amount = f"{gap * 100:.2f} points" if is_share(name) else score_text(name, gap)
    judgement = "better" if (after > before) == higher_is_better(name, run.metrics) else "worse"
    return tag("dd", f"{amount} {judgement}", class_=judgement)
