"""The README and docs/ agree with the package: links lead somewhere, and flags, names and signatures match."""

import ast
import contextlib
import functools
import importlib.util
import inspect
import io
import re
import shlex
from pathlib import Path

import pytest

import onert_train as ot
from onert_train import cli, data
from onert_train.compat import command as compat_command

ROOT = Path(__file__).parents[1]
PAGES = {path: path.read_text("utf-8") for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
REFERENCE = PAGES[ROOT / "docs/reference.md"]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*(?::raw)?")
# Those of cmake, setup.py, flower-supernode and pytest.
FOREIGN_FLAGS = {"--build", "--inplace", "--node-config", "--thorough"}
# `Trainer` calls it on whatever it is given.


def prose(page):
    return FENCE.sub("", PAGES[page])


def links(page):
    """The file and the anchor of each relative link."""
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        name, _, anchor = target.partition("#")
        yield (page.parent / name).resolve() if name else page, anchor


@functools.cache
def anchors(page):
    """As GitHub makes them, which numbers the repeats of a heading."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return {f"{slug}-{n}" if (n := slugs[:i].count(slug)) else slug for i, slug in enumerate(slugs)}


def flags_in_help(main, *words):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main([*words, "--help"])
    flags = set(FLAG.findall(" ".join(re.findall(r"^  (-.*?)(?:  |$)", text.getvalue(), re.MULTILINE))))
    assert "--help" in flags
    return flags


@pytest.fixture(scope="module")
def flags():
    return set().union(*(flags_in_help(cli.main, name) for name in cli._COMMANDS))


def test_links_and_anchors_exist():
    broken = [
        f"{page.name}: {file.name}#{anchor}"
        for page in PAGES
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert not broken


def test_the_readme_links_every_page():
    readme = ROOT / "README.md"
    assert PAGES.keys() - {file for file, _ in links(readme)} == {readme}


def test_every_command_and_flag_is_documented(flags):
    listed = re.findall(r"`onert-train ([a-z][\w-]*)", PAGES[ROOT / "docs/command-line.md"])
    assert set(listed) == set(cli._COMMANDS)
    pages = ("command-line", "data", "tables", "c-export")
    documented = FLAG.findall("".join(prose(ROOT / f"docs/{name}.md") for name in pages))
    assert not sorted(flags.difference(documented))


def test_every_documented_flag_exists(flags):
    scripts = [
        path.read_text("utf-8")
        for folder in ("recipes", "tests/fuzz", "tests/durability")
        for path in (ROOT / folder).rglob("*.py")
    ]
    of_scripts = set(re.findall(r'"(--[\w-]+)"', "".join(scripts)))
    known = flags | flags_in_help(compat_command.main) | of_scripts | FOREIGN_FLAGS
    assert not [
        (page.name, flag) for page in PAGES for flag in FLAG.findall(PAGES[page]) if flag not in known
    ]


def test_examples_parse():
    for page, text in PAGES.items():
        for language, code in FENCE.findall(text):
            if language == "python":
                ast.parse(code, page.name)
            for line in re.findall(r"^(?:\$ )?onert-train (.*)", code.replace("\\\n", ""), re.MULTILINE):
                cli._parse(shlex.split(line, comments=True))


def test_the_reference_lists_exactly_the_public_names():
    assert set(re.findall(r"\bot\.(\w+)", REFERENCE)) == set(ot.__all__)
    members = REFERENCE.partition("| Member | Meaning |")[2].partition("\n\n")[0]
    listed = re.findall(r"`(\w+)", "".join(re.findall(r"^\| (.*?) \|", members, re.MULTILINE)))
    assert set(listed) == {name for name in dir(ot.Trainer) if not name.startswith("_")}


@pytest.mark.parametrize("name", ["data", "federated", "losses", "observers", "optimizers"])
def test_the_reference_lists_a_modules_names(name):
    # Read from the source, since importing Flower takes seconds.
    source = Path(importlib.util.find_spec(f"onert_train.{name}").origin).read_text("utf-8")
    names = ast.literal_eval(re.search(r"^__all__ = (\[.*?\])", source, re.MULTILINE | re.DOTALL)[1])
    assert not set(names) - set(re.findall(r"`(\w+)`", REFERENCE))


@pytest.mark.parametrize(
    ("page", "owners"),
    [
        ("reference", [ot, ot.Trainer, ot.Session]),
        ("builder", [ot.Builder]),
        ("c-export", [ot]),
        ("data", [data]),
        ("lora", [ot]),
        ("optimizers", [ot.optimizers]),
    ],
)
def test_signatures_match(page, owners):
    """Those with a `*` or in a table's first column. One that ends in `...` gives only the first parameters."""
    text = prose(ROOT / f"docs/{page}.md")
    found = re.findall(r"`(?:ot\.)?(\w+)\(([^`]*\*, [^`]*)\)`", text)
    found += re.findall(r"^\| `(?:ot\.)?(\w+)\(([^`]*)\)`", text, re.MULTILINE)
    assert found
    for name, written in found:
        documented = inspect.signature(eval(f"lambda {written.removesuffix(', ...')}: None")).parameters
        function = next(getattr(owner, name) for owner in owners if hasattr(owner, name))
        actual = [x for x in inspect.signature(function).parameters.values() if x.name != "self"]
        if written.endswith("..."):
            actual = actual[: len(documented)]
        assert list(documented.values()) == [
            x.replace(annotation=x.empty) for x in actual if x.kind != x.VAR_KEYWORD
        ], name
