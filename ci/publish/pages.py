"""Puts the generated figures into the docs."""

import hashlib
import re
from pathlib import Path

from ci.publish.figures import Figures, plotted
from ci.publish.results import Results
from sieveops._files import write_text
from sieveops.bench.plot import plot

PAGES = ("README.md", "docs/performance.md", "docs/support.md", "docs/training.md")
PLOT = "docs/decode.png"
BLOCK = re.compile(r"(<!-- make publish: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def generated_pages(root: Path, results: Results) -> dict[str, str]:
    def fill(match: re.Match[str]) -> str:
        return f"{match[1]}{figures.block(match[2])}\n{match[3]}"

    figures = Figures(results)
    return {page: BLOCK.sub(fill, (root / page).read_text(encoding="utf-8")) for page in PAGES}


def out_of_date(root: Path, results: Results) -> list[str]:
    pages = generated_pages(root, results)
    stale = [page for page, text in pages.items() if (root / page).read_text(encoding="utf-8") != text]
    return stale + [PLOT] * (_plot_digest(results).encode() not in (root / PLOT).read_bytes())


def publish(root: Path, results: Results) -> None:
    """Results that cannot fill every page change nothing."""
    pages = generated_pages(root, results)
    if PLOT in out_of_date(root, results):
        plot(plotted(results.bench), root / PLOT, {"Description": _plot_digest(results)})
    results.write(root)
    for page, text in pages.items():
        write_text(root / page, text)


def _plot_digest(results: Results) -> str:
    """The picture carries it, as its pixels differ between releases of matplotlib."""
    drawn = [
        (each.name, each.microseconds, each.peer, each.peer_microseconds) for each in plotted(results.bench).records
    ]
    return hashlib.sha256(repr(drawn).encode()).hexdigest()
