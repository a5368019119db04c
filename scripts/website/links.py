"""Check a built site: each link, image and script is there, and so is each anchor."""

from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit


class _Page(HTMLParser):
    def __init__(self, file: Path) -> None:
        super().__init__()
        self.ids: set[str | None] = set()
        self.addresses: set[tuple[str, str]] = set()
        self.feed(file.read_text())

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        given = dict(attrs)
        self.ids.add(given.get("id"))
        if address := given.get("href") or given.get("src"):
            self.addresses.add((tag, address))


def broken_links(site: Path) -> list[str]:
    """A line for each fault. A page may link to another host, but not load anything from one."""
    site = site.resolve()
    pages, faults = {file: _Page(file) for file in sorted(site.rglob("*.html"))}, []
    for file, page in pages.items():
        for tag, address in sorted(page.addresses):
            scheme, host, path, _, anchor = urlsplit(address)
            if scheme or host:
                works = tag == "a" or scheme == "data"
            else:
                target = (file.parent / unquote(path)).resolve() if path else file
                has_anchor = not anchor or (
                    target in pages and unquote(anchor) in pages[target].ids
                )
                works = target.is_file() and target.is_relative_to(site) and has_anchor
            if not works:
                faults.append(f"{file.relative_to(site)} has a broken link to {address}")
    return faults
