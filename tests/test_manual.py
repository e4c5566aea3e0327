"""The code in the manual and in the notebooks runs, and the links work without the site."""

import json
import re
from pathlib import Path

import matplotlib
import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page
    for pattern in ("*.md", "docs/*.md", "benchmarks/results/*.md", "examples/*/*.md")
    for page in sorted(ROOT.glob(pattern))
]


def name(path):
    return str(path.relative_to(ROOT))


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """Those of the headings, as GitHub spells them."""
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", [p for p in PAGES if BLOCK.search(p.read_text("utf-8"))], ids=name)
def test_page(page, as_if_built):  # A page may export a program for CUDA.
    exec("\n".join(BLOCK.findall(page.read_text("utf-8"))), {})


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
@pytest.mark.long
@pytest.mark.costly(1)
def test_notebook(path, capsys):
    matplotlib.use("agg")
    cells = json.loads(path.read_text())["cells"]
    exec("\n".join("".join(c["source"]) for c in cells if c["cell_type"] == "code"), {})
    assert float(re.search(r"accuracy.* ([\d.]+)%", capsys.readouterr().out)[1]) > 85


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", prose(page)):
        path = page.parent / target if target else page
        assert path.is_file(), target
        assert not anchor or anchor in anchors(path), f"{target}#{anchor}"


def test_the_readme_lists_every_page():
    """The site holds only what links lead to."""
    readme = (ROOT / "README.md").read_text("utf-8")
    assert not [page for page in map(name, ROOT.glob("docs/*.md")) if f"({page})" not in readme]
