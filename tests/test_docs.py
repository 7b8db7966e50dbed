"""Every Python snippet in the manual runs, and its links resolve."""

import logging
import re
import runpy
from pathlib import Path

import pytest
import torch

import hopcompat as hc

ROOT = Path(__file__).parent.parent
SNIPPET = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
OUTPUT = re.compile(r"^```\n\n```text\n(.*?)^```", re.DOTALL | re.MULTILINE)  # straight after a snippet
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if SNIPPET.search(page.read_text())]


def outline(text):
    """Without the paths, numbers and columns, which differ from run to run."""
    return re.sub(r"\S+\.py|[\d.,]+| +", "", text)


@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets_run_and_print_what_the_page_shows(page, tmp_path, monkeypatch, capsys, recwarn):
    script = tmp_path / "page.py"
    script.write_text("\n".join(SNIPPET.findall(page.read_text())))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.root, "handlers", [])  # as in a new process
    torch._dynamo.reset()
    assert "hc" in runpy.run_path(str(script))
    printed = outline("\n".join([*capsys.readouterr(), *(f"{w.category.__name__}: {w.message}" for w in recwarn)]))
    shown = [line for text in OUTPUT.findall(page.read_text()) for line in text.splitlines() if line != "..."]
    assert [line for line in shown if outline(line) not in printed] == []


def test_links_resolve_and_every_public_name_is_documented():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\(([^):#]+)[)#]", SNIPPET.sub("", page.read_text())):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
    documented = re.findall(r"^::: hopcompat\.(.*)", (ROOT / "docs" / "api.md").read_text(), re.MULTILINE)
    inner = [f"{module}.{name}" for module in ("fx", "onnx") for name in getattr(hc, module).__all__]
    assert {*hc.__all__, *inner} - {"fx", "onnx", *documented} == set()
