"""Every Python snippet in the manual runs, and its links resolve."""

import re
import runpy
from pathlib import Path

import pytest
import torch

import hopcompat as hc

ROOT = Path(__file__).parent.parent
SNIPPET = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if SNIPPET.search(page.read_text())]


@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets_run(page, tmp_path, monkeypatch):
    script = tmp_path / "page.py"
    script.write_text("\n".join(SNIPPET.findall(page.read_text())))
    monkeypatch.chdir(tmp_path)
    torch._dynamo.reset()
    assert "hc" in runpy.run_path(str(script))


def test_links_resolve_and_every_public_name_is_documented():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\(([^):#]+)[)#]", SNIPPET.sub("", page.read_text())):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
    api = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in hc.__all__ if not re.search(rf"`@?{name}\b", api)] == []
