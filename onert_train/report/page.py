"""The page: its sections in order, in a document that loads nothing and runs nothing."""

from __future__ import annotations

from importlib.resources import files
from pathlib import Path

from onert_train.files.atomic import replacing
from onert_train.ir.text import shortened
from onert_train.report.classes import classes
from onert_train.report.costs import costs
from onert_train.report.curves import curves
from onert_train.report.markup import Html, section, tag
from onert_train.report.run import Run
from onert_train.report.scores import comparison

_META = Html(
    '<meta charset="utf-8">'
    '<meta http-equiv="Content-Security-Policy"'
    " content=\"default-src 'none'; img-src data:; style-src 'unsafe-inline';"
    " base-uri 'none'; form-action 'none'\">"
    '<meta name="viewport" content="width=device-width, initial-scale=1">'
)


def write_report(run: Run, path: Path) -> None:
    style = Html(files(__package__).joinpath("style.css").read_text("utf-8"))
    head = tag("head", _META, tag("title", run.title), tag("style", style))
    sections = comparison(run), run.illustration, curves(run), classes(run), costs(run), _facts(run)
    main = tag("main", _header(run), *sections)
    page = tag("html", head, tag("body", main), lang="en")
    with replacing(path) as file:
        file.write(f"<!doctype html>\n{page}\n".encode())


def _header(run: Run) -> Html:
    lines = (tag("p", line) for line in run.verdict.split("\n"))
    verdict = tag("div", *lines, class_="verdict good" if run.is_good else "verdict bad")
    doubts = tag("div", *(tag("p", doubt) for doubt in run.doubts), class_="verdict doubtful")
    return tag(
        "header",
        tag("p", "onert-train report", class_="kicker"),
        tag("h1", shortened(run.title, 120)),
        run.verdict and verdict,
        doubts if run.doubts else "",
    )


def _facts(run: Run) -> str:
    rows = [part for label, text in run.facts for part in (label and tag("dt", label), tag("dd", text))]
    return section("Setup", "", tag("dl", *rows, class_="facts")) if rows else ""
