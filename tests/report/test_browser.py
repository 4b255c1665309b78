"""The pages as Chromium lays them out. One browser loads them all, in frames of two widths."""

import json
import re
import shutil
import subprocess
from html import escape, unescape

import pytest

from onert_train.report import write_report
from tests.report.runs import MARKUP, RUNS

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
WIDTHS = (360, 1100)

pytestmark = pytest.mark.skipif(
    CHROMIUM is None, reason="Chromium is not installed; .ci/install-tools adds it"
)

MEASURE = """
function measure(page) {
  const all = (selector, root = page) => [...root.querySelectorAll(selector)];
  const box = element => element.getBoundingClientRect();
  const meet = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
  const holds = (a, b) => a.left <= b.left && b.right <= a.right && a.top <= b.top && b.bottom <= a.bottom;
  const script = page.createElement("script");
  script.textContent = "document.hasRun = true";
  const found = {
    title: page.title,
    headings: all("h2").map(heading => heading.textContent),
    active: all("script, img, link, iframe, [src], [href]").length,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    curves: all(".chart path").filter(path => path.getTotalLength() > 0).length,
    strays: all(".chart").flatMap(chart => all("text, circle, path[d^=M]", chart)
      .filter(mark => !holds(box(chart), box(mark))).map(mark => mark.outerHTML)),
    collisions: all(".chart").flatMap(chart => all("text", chart).filter((label, at, labels) =>
      labels.slice(0, at).some(other => meet(box(label), box(other)))).map(label => label.textContent)),
  };
  page.body.append(script);
  return {...found, runs_scripts: page.hasRun === true};
}
onload = () => {
  const frames = [...document.querySelectorAll("iframe")];
  document.body.textContent = JSON.stringify(frames.map(frame => measure(frame.contentDocument)));
};
"""


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("browser")
    frames = {}
    for case, run in RUNS.items():
        write_report(run, folder / "run.html")
        page = escape((folder / "run.html").read_text("utf-8"))
        frames |= {(case, width): f'<iframe width={width} srcdoc="{page}"></iframe>' for width in WIDTHS}
    harness = folder / "frames.html"
    harness.write_text(f"<meta charset=utf-8><script>{MEASURE}</script>{''.join(frames.values())}", "utf-8")
    flags = [
        "--headless",
        "--no-sandbox",
        "--disable-background-networking",
        f"--user-data-dir={folder / 'profile'}",
    ]
    dom = subprocess.run(
        [CHROMIUM, *flags, "--dump-dom", harness.as_uri()], capture_output=True, check=True, timeout=120
    ).stdout.decode()
    return dict(zip(frames, json.loads(unescape(re.search("<body>(.*)</body>", dom, re.S)[1])), strict=True))


# One test, so that parallel workers do not each start a browser.
def test_every_page_fits_and_stays_inert(layouts):
    clean = {"overflow": 0, "strays": [], "collisions": [], "active": 0, "runs_scripts": False}
    for case, layout in layouts.items():
        assert {key: layout[key] for key in clean} == clean, case

    ordinary = layouts["ordinary", 1100]
    assert ordinary["headings"] == ["Before and after", "Training", "Classes", "Memory and time", "Setup"]
    assert ordinary["curves"] == 6
    assert layouts["one epoch", 360]["curves"] == 1
    assert "Classes" not in layouts["regression", 360]["headings"]
    assert layouts["hostile", 360]["title"].startswith(MARKUP)
