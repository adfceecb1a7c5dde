"""Runs the examples in the documentation, the demo, and a slice of the benchmark."""

import inspect
import pathlib
import re
import runpy
import sys
from xml.etree import ElementTree

import pytest
import tf_sluice as sluice

ROOT = pathlib.Path(__file__).parent.parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def run_script(monkeypatch, script, *arguments):
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
    runpy.run_module(script, run_name="__main__")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda page: page.name
)
def test_examples_run_in_order(page, tmp_path, monkeypatch):
    """A page's examples form one program. It is put in a file, where AutoGraph can read it."""
    program = tmp_path / "example.py"
    program.write_text("\n".join(EXAMPLE.findall(page.read_text())))
    monkeypatch.chdir(tmp_path)
    try:
        runpy.run_path(str(program))
    finally:
        sluice.disable()


def test_links_between_pages_resolve():
    links = {
        page.parent / target
        for page in PAGES
        for target in re.findall(r"\]\((?!http)([^)#]+\.(?:md|svg))[^)]*\)", page.read_text())
    }
    assert links and not [link for link in links if not link.exists()]


def test_the_reference_names_every_public_function_and_argument():
    reference = (ROOT / "docs" / "api.md").read_text()
    for module in (sluice, sluice.functional, sluice.util):
        for name in module.__all__:
            assert re.search(rf"[`.]{name}\b", reference), name
            if inspect.isfunction(function := getattr(module, name)):
                for argument in inspect.signature(function).parameters:
                    assert argument in reference, (name, argument)


def test_demo_learns_and_agrees_with_stock(tmp_path, monkeypatch, capsys):
    (tmp_path / "text").write_text("to bé or not to bé, " * 20, encoding="utf-8")
    run_script(monkeypatch, "examples.char_gru", tmp_path / "text", "--steps", 60)
    output = capsys.readouterr().out
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses[-1] < losses[0] / 4
    assert output.count("same values") == 2
    assert "or not to bé" in output[-200:]


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "No such file"), (b"", "0 characters"), (b"\xff" * 99, "UTF-8"), (b"\0" * 99, "NUL")],
)
def test_demo_refuses_bad_files(content, message, tmp_path, monkeypatch):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        run_script(monkeypatch, "examples.char_gru", tmp_path / "text")


def test_benchmark_checks_values_and_renders_its_page(tmp_path, monkeypatch):
    figures, page = tmp_path / "run.json", tmp_path / "performance.md"
    options = ["--seconds", 0, "--warm-up", 0, "--json", figures]
    with pytest.raises(SystemExit) as outcome:
        run_script(monkeypatch, "benchmarks", "gradient/gru/8x|wordpiece/200$", *options)
    assert not outcome.value.code

    page.write_text("method\n<!-- figures: begin -->stale<!-- figures: end -->\nmore")
    run_script(monkeypatch, "benchmarks.report", figures, "--page", page)
    text = page.read_text()
    assert text.startswith("method\n") and text.endswith("\nmore")
    assert "gru 8x32" in text and "stale" not in text and "fails" not in text
    chart = ElementTree.parse(tmp_path / "performance.svg")
    assert "uncompilable/wordpiece/200" in chart.getroot().itertext()
