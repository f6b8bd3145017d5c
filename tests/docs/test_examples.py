"""Runs the examples of the README and of every page in docs/, and follows their links."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
import typer

from untranspose.cli.app import app

from versions import IS_NEWEST

ROOT = Path(__file__).parent.parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ZOO_MODEL = "tfraw_resnet"  # tests/zoo runs them all

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def commands(script):
    """The arguments of each call of untranspose. Setting up and benchmarks are not for a test to run."""
    for line in script.replace("\\\n", " ").splitlines():
        for command in line.split("&&"):
            words = shlex.split(command, comments=True)
            if words and Path(words[0]).name == "untranspose":
                yield words[1:]


@pytest.fixture
def clone(workdir):
    """What the examples take for granted."""
    shutil.copytree(ROOT / "examples", "examples")
    shutil.copytree(ROOT / "models", "models")
    Path("my_models").mkdir()
    shutil.copy("in.onnx", "my_models")
    Path("models/manifest.toml").write_text(f'format_version = 1\n[models.{ZOO_MODEL}]\npath = "{ZOO_MODEL}.onnx"\n')
    Path("models/baseline.json").write_text('{"format_version": 1, "models": {}}')


@each_page
def test_examples_run(page, clone, cli):
    names = {"__name__": __name__}
    for language, text in blocks(page):
        if language == "python":
            exec(compile(text, page.name, "exec"), names)
        for arguments in commands(text) if language == "sh" else ():
            if "--scheduler" in arguments:  # its address is a placeholder
                typer.main.get_command(app).commands["zoo"].make_context("zoo", arguments[1:])
            else:
                ended = cli(*arguments)
                assert ended.code == 0 or ("upgrade onnx" in ended.err and not IS_NEWEST), (arguments, ended.err)


def test_the_readme_has_examples_to_run():
    found = [arguments[0] for language, text in blocks(PAGES[0]) if language == "sh" for arguments in commands(text)]
    assert {"optimize", "explain"} <= set(found)


@each_page
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings}, file


def test_the_page_of_rewrites_is_up_to_date():
    page = runpy.run_path(str(ROOT / "docs/make_rewrites.py"))["page"]()
    assert (ROOT / "docs/rewrites.md").read_text(encoding="utf-8") == page, "run `python docs/make_rewrites.py`"


def test_every_flag_is_documented():
    manual = "".join((ROOT / "docs" / name).read_text(encoding="utf-8") for name in ("cli.md", "zoo.md"))
    for command in typer.main.get_command(app).commands.values():
        for parameter in command.params:
            spellings = [each for each in (*parameter.opts, *parameter.secondary_opts) if each.startswith("--")]
            assert not spellings or any(f"`{each}" in manual for each in spellings), spellings
