"""What MkDocs needs to build pages that are written to be read in the repository too."""

import html
import logging
import posixpath
import re
from pathlib import Path
from typing import Any

from latex2mathml.converter import convert
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

LOGGER = logging.getLogger("mkdocs.hooks")
ROOT = Path(__file__).parents[1]
# The repository's files outside docs/ that are pages of the site, with their names there.
OUTER_PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}
LINK = re.compile(r"(?P<image>!?)\[(?P<text>[^\]]*)\]\((?!\w+:|#)(?P<path>[^)#\s]+)(?P<anchor>#[^)]*)?\)")
EQUATION = re.compile(r'(?<=class="arithmatex">)\\(?P<bracket>[(\[])(?P<latex>.*?)\\[)\]](?=</)', re.S)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add the pages and the benchmarks' pictures that lie outside docs/."""
    pictures = [path.relative_to(ROOT).as_posix() for path in ROOT.glob("benchmarks/*/results/*.png")]
    for path in (*OUTER_PAGES, *pictures):
        files.append(File.generated(config, OUTER_PAGES.get(path, path), abs_src_path=str(ROOT / path)))
    return files


def on_page_markdown(markdown: str, page: Page, files: Files, **_: Any) -> str:
    """Lead each link to its target's place in the site. A file that the site lacks is named by its path."""
    folder = Path(page.file.abs_src_path).parent

    def relink(link: re.Match[str]) -> str:
        target = (folder / link["path"]).resolve()
        if not (target.exists() and target.is_relative_to(ROOT)):
            LOGGER.warning(f"{page.file.src_uri} links to {link['path']}, which is not in the repository.")
            return link[0]
        path = target.relative_to(ROOT).as_posix()
        in_site = OUTER_PAGES.get(path, path.removeprefix("docs/"))
        if files.get_file_from_path(in_site) is None:
            return f"{link['text']} (`{path}`)"
        relative = posixpath.relpath(in_site, posixpath.dirname(page.file.src_uri) or ".")
        return f"{link['image']}[{link['text']}]({relative}{link['anchor'] or ''})"

    return LINK.sub(relink, markdown)


def on_page_content(content: str, **_: Any) -> str:
    """Write the equations as MathML, which browsers draw with no script."""

    def as_mathml(equation: re.Match[str]) -> str:
        display = "block" if equation["bracket"] == "[" else "inline"
        mathml = convert(html.unescape(equation["latex"]), display=display)
        if "\\" in mathml:
            LOGGER.warning(f"This equation has a command that cannot be drawn: {equation['latex']}")
        return mathml

    return EQUATION.sub(as_mathml, content)
