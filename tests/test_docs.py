"""The manual agrees with the package: its examples run, its links and flags exist, and its references are current."""

import contextlib
import functools
import importlib
import io
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from onert_train import cli
from onert_train.cli.flags.spelling import negated
from onert_train.compat import command as compat_command
from onert_train.tasks.job.options import TABLE, flag
from recipes import manual
from recipes.benchmarks import page as benchmarks
from recipes.pages import filled
from tests import manual_files

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = {path: path.read_text("utf-8") for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*(?::raw)?")
COMMANDS = {"onert-train": cli.main, "onert_train": compat_command.main}
# These lines set up, test or measure a checkout, which other tests and CI do.
NOT_RUN = ("make ", "pip ", ". .venv", "python -m recipes.", "python -m tests.")


def prose(page):
    return FENCE.sub("", PAGES[page])


def links(page):
    """Yields the file and the anchor of each relative link."""
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        name, _, anchor = target.partition("#")
        yield (page.parent / name).resolve() if name else page, anchor


@functools.cache
def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def examples(page):
    """Yields each Python block and each command line, in the page's order."""
    for language, code in FENCE.findall(PAGES[page]):
        if language == "python":
            yield language, code
        elif language == "sh":
            lines = code.replace("\\\n", "").splitlines()
            yield from ((language, line) for line in lines if not line.startswith(NOT_RUN))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    return folder, manual_files.write(folder)


@pytest.mark.parametrize("page", [page for page in PAGES if any(examples(page))], ids=lambda page: page.name)
def test_examples_run(page, files, tmp_path, monkeypatch):
    folder, arrays = files
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "work"))
    names = dict(arrays)
    for language, code in examples(page):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        else:
            program, *words = shlex.split(code, comments=True)
            if "--memory-limit" in words:  # It counts the whole process.
                subprocess.run([sys.executable, "-m", "onert_train", *words], check=True)
            else:
                assert COMMANDS[program](words) == 0, code


def test_generated_parts_are_current():
    assert not [page.name for page, text in manual.pages().items() if text != PAGES[page]], "run `make docs`"


def test_every_option_is_in_the_reference():
    listed = FLAG.findall(PAGES[ROOT / "docs/reference.md"])
    assert not [name for name in TABLE if name != "model" and flag(name) not in listed]


def test_the_members_in_the_reference_exist():
    modules = [importlib.import_module(f"onert_train{suffix}") for suffix in manual.MODULES]
    classes = {name: getattr(module, name) for module in modules for name in module.__all__}
    for name, members in manual.MEMBERS.items():
        fields = {field for base in classes[name].__mro__ for field in getattr(base, "__annotations__", ())}
        assert not set(members.split()) - fields - set(dir(classes[name])), name


def test_links_and_anchors_exist():
    assert not [
        f"{page.name}: {file.name}#{anchor}"
        for page in PAGES
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]


def test_every_page_is_within_two_links_of_the_readme():
    near = {file for file, _ in links(README)}
    assert PAGES.keys() <= {README, *near, *(file for page in near & PAGES.keys() for file, _ in links(page))}


def test_pages_that_the_code_cites_exist():
    sources = [ROOT / "pyproject.toml", *ROOT.glob("onert_train/**/*.py"), *ROOT.glob("recipes/**/*.py")]
    cited = [
        (path, name) for path in sources for name in re.findall(r"docs/[\w-]+\.md", path.read_text("utf-8"))
    ]
    assert not [(path.name, name) for path, name in cited if ROOT / name not in PAGES]


def test_every_documented_flag_exists():
    with contextlib.redirect_stdout(io.StringIO()) as usage, contextlib.suppress(SystemExit):
        compat_command.main(["--help"])
    known = {
        "--inplace",
        "--node-config",
        "--jinja",
        "--archs",
    }  # Of setup.py, Flower, llama.cpp and cibuildwheel.
    known.update(FLAG.findall(usage.getvalue()), ["--thorough"])
    known.update(["--help-all"], map(flag, TABLE), map(negated, TABLE))
    for folder in ("recipes", "tests/fuzz", "tests/durability"):
        for path in (ROOT / folder).rglob("*.py"):
            known.update(re.findall(r'"(--[\w-]+)"', path.read_text("utf-8")))
    assert not [(page.name, x) for page in PAGES for x in FLAG.findall(PAGES[page]) if x not in known]


@pytest.mark.parametrize("name", benchmarks.SECTIONS)
def test_a_benchmark_replaces_only_its_own_tables(name):
    output = "A machine.\n\n" + "".join(
        f"### T{n}\n\n| a    | b |\n| ---- | - |\n| {n} | 2 |\n\n" for n in range(3)
    )
    section = benchmarks.SECTIONS[name]
    text = filled(benchmarks.PAGE, {name: benchmarks.block(section, output)})
    assert text.count("| a | b |") == section.tables
    assert re.findall("<!--.*", text) == re.findall("<!--.*", PAGES[benchmarks.PAGE])
