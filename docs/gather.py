"""Fills the folder from which `make docs` builds the site.

The pages keep their places in the repository, so that one link works both there and in the site.
"""

import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGES = ROOT / "build/pages"
FILES = "README.md", "CHANGELOG.md", "docs/*.md", "docs/*.svg", "examples/**/*.py"


def help_of_commands() -> str:
    """Each command's help as Markdown, without the title and the list that Typer puts first."""
    arguments = "-m typer gen_plugins.entrypoints.cli utils docs --name gen-plugins".split()
    text = subprocess.check_output([sys.executable, *arguments], text=True)
    return text[text.index("\n## ") :]


if __name__ == "__main__":
    shutil.rmtree(PAGES, ignore_errors=True)
    for file in (file for pattern in FILES for file in ROOT.glob(pattern)):
        copy = PAGES / file.relative_to(ROOT)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
    with (PAGES / "docs/commands.md").open("a", encoding="utf-8") as page:
        page.write(help_of_commands())
