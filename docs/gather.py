"""Fills the folder from which `make docs` builds the site.

The pages keep their places in the repository, so that one link works both there and in the site.
"""

import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PAGES = ROOT / "build/pages"
CODE = re.compile(r"```.*?```|`[^`]*`", re.DOTALL)
RELATIVE_LINK = re.compile(r"\]\(([^)#:\s]+)[)#]")


def copy(file: Path) -> None:
    target = PAGES / file.resolve().relative_to(ROOT)
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(file, target)


def help_of_commands() -> str:
    """Each command's help as Markdown, without the title and the list that Typer puts first."""
    arguments = "-m typer gen_plugins.entrypoints.cli utils docs --name gen-plugins".split()
    text = subprocess.check_output([sys.executable, *arguments], text=True)
    return text[text.index("\n## ") :]


if __name__ == "__main__":
    shutil.rmtree(PAGES, ignore_errors=True)
    for page in ROOT / "README.md", *ROOT.glob("docs/*.md"), ROOT / "CHANGELOG.md":
        copy(page)
        # Zensical checks links to pages and anchors, but not those to files such as the examples.
        for link in RELATIVE_LINK.findall(CODE.sub("", page.read_text(encoding="utf-8"))):
            if not (page.parent / link).is_file():
                sys.exit(f"{page.relative_to(ROOT)} links to {link}, which is not a file")
            copy(page.parent / link)
    with (PAGES / "docs/commands.md").open("a", encoding="utf-8") as commands:
        commands.write(help_of_commands())
