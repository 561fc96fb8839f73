"""An MkDocs hook that adds the repository's top files to the site, with the README as its home."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

PAGES = {
    "README.md": "index.md",
    "CHANGELOG.md": "CHANGELOG.md",
    "CONTRIBUTING.md": "CONTRIBUTING.md",
    "LICENSE": "LICENSE.txt",
}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    def moved(link: re.Match[str]) -> str:
        return "](" + PAGES.get(link[1], link[1].removeprefix("docs/"))

    for name, page in PAGES.items():
        text = (Path(config.docs_dir).parent / name).read_text(encoding="utf-8")
        files.append(File.generated(config, page, content=re.sub(r"\]\(([^)#]+)", moved, text)))
    return files
