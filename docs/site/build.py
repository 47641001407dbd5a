"""Build the manual as a site, in build/site. Any warning, such as a broken link, fails the build.

The pages link to each other as GitHub shows them, and some lie outside docs/: the change log, and the
write-ups of the examples. Zensical reads one folder, so they are first gathered in build/pages.
"""

import posixpath
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = ROOT / "build" / "pages"
RELATIVE_LINK = re.compile(r"(?<=\]\()(?!https?:)[^)#\s]+(?=[)#])")


def gather(source: str, gathered: set[str]) -> Path:
    """Copy a file of the repository to the pages, with all that it links to, and return the copy's path."""
    copy = PAGES / source.removeprefix("docs/")
    if source in gathered:
        return copy
    gathered.add(source)

    copy.parent.mkdir(parents=True, exist_ok=True)
    if copy.suffix != ".md":
        return shutil.copyfile(ROOT / source, copy)

    def follow(link: re.Match[str]) -> str:
        target = posixpath.normpath(posixpath.join(posixpath.dirname(source), link[0]))
        return posixpath.relpath(gather(target, gathered).as_posix(), copy.parent.as_posix())

    text = (ROOT / source).read_text("utf-8")
    copy.write_text(RELATIVE_LINK.sub(follow, text), "utf-8")
    return copy


def main() -> None:
    """Gather the pages and run Zensical on them."""
    shutil.rmtree(PAGES, ignore_errors=True)
    gather("docs/index.md", set())
    gather("docs/site/style.css", set())

    command = [sys.executable, "-m", "zensical", "build", "--clean", "--strict"]
    build = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(build.stdout, end="")

    # --strict overlooks the warnings about docstrings, such as one that describes an unknown argument.
    docstring_warning = re.search(r"^(griffe|mkdocstrings\w*): ", build.stdout, re.MULTILINE)
    if build.returncode or docstring_warning:
        sys.exit("The manual has the faults above.")
    print(f"Open {ROOT / 'build' / 'site' / 'index.html'}")


if __name__ == "__main__":
    main()
