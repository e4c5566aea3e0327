"""A MkDocs hook that gives the site the layout of the repository.

The site holds the README and every file that a chain of links leads to, each at its own path. So
one relative link works both on the site and in a clone. Programs and notebooks become pages.
"""

import json
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[2]
LINK = re.compile(r"\]\(([^):#]+)(?:#[^)]*)?\)")
LANGUAGES = {".py": "python", ".cc": "cpp", ".h": "cpp", ".cu": "cuda", ".cuh": "cuda"}


class _Page(File):
    """A page that keeps the name of its source, such as digits.py, so that links find it."""

    def is_documentation_page(self) -> bool:
        return True


def _fenced(text: str, language: str = "text") -> str:
    return f"````{language}\n{text.rstrip()}\n````"


def _notebook(text: str) -> Iterator[str]:
    for cell in json.loads(text)["cells"]:
        source = "".join(cell["source"])
        yield _fenced(source, "python") if cell["cell_type"] == "code" else source
        for output in cell.get("outputs", ()):
            data = output.get("data", {})
            if image := data.get("image/png"):
                yield f"![Figure](data:image/png;base64,{''.join(image).strip()})"
            else:
                yield _fenced("".join(output.get("text") or data.get("text/plain", "")))


def _markdown(name: str) -> str:
    path = ROOT / name
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".ipynb":
        return "\n\n".join(_notebook(text))
    if path.suffix == ".md":
        return text
    return f"# {name}\n\n{_fenced(text, LANGUAGES.get(path.suffix, 'text'))}"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    site = Files(file for file in files if file.src_dir != config.docs_dir)  # The theme's.
    names = ["README.md"]
    while names:
        name = names.pop()
        # MkDocs reports a link to a file that is missing.
        if site.get_file_from_path(name) or not (ROOT / name).is_file():
            continue
        if name.endswith((".svg", ".png")):
            site.append(File.generated(config, name, abs_src_path=str(ROOT / name)))
            continue
        text = _markdown(name)
        page = _Page.generated(config, name, content=text)
        if not name.endswith(".md"):  # Else snake.h and snake.cu would both be snake.html.
            page.dest_uri = f"{name}.html"
        site.append(page)
        if name.endswith((".md", ".ipynb")):
            folder = posixpath.dirname(name)
            names += (posixpath.normpath(posixpath.join(folder, to)) for to in LINK.findall(text))
    return site
