"""Lists a crate's public API from its rustdoc pages, one signature a line: list_api.py target/doc/CRATE."""

import html
import re
import sys
from collections.abc import Iterator
from pathlib import Path

DECLARATION = re.compile(r'<pre class="rust item-decl">(.*?)</pre>', re.DOTALL)
HEADER = re.compile(r'<h([34]) class="code-header">(.*?)</h\1>', re.DOTALL)
AUTO_TRAITS = ("Send", "Sync")


def text(markup: str) -> str:
    markup = re.sub(r"<summary.*?</summary>|<a [^>]*data-notable-ty.*?</a>", "", markup)
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", markup.replace("<div", " <div"))).split())


def signatures(page: str) -> Iterator[str]:
    yield from map(text, DECLARATION.findall(page))
    own, _, automatic = page.partition('id="blanket-implementations"')[0].partition('id="synthetic-implementations"')
    # The methods of a trait are in its declaration, and those of a `Deref` target belong to that type.
    own = re.sub(r'<h2 id="deref-methods.*?(?=<h2 id="trait-impl)', "", own, flags=re.DOTALL)
    inherent = False
    for level, header in HEADER.findall(own):
        line = text(header)
        if level == "3":
            inherent = " for " not in line
        if level == "3" or inherent:
            yield line
    for _, header in HEADER.findall(automatic):
        if any(f" {name} for " in text(header) for name in AUTO_TRAITS):
            yield text(header)


def main(folder: Path) -> None:
    for link in sorted(re.findall(r'<li><a href="([^"#]+\.html)">', (folder / "all.html").read_text())):
        *modules, file = link.split("/")
        print("::".join([folder.name, *modules, file.split(".")[1]]))
        for line in signatures((folder / link).read_text()):
            print(f"    {line}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
