"""Draws our times beside the peers'."""

import re
from pathlib import Path
from typing import Any

from sieveops._files import replacing
from sieveops.bench.case import AUTO
from sieveops.bench.record import Record
from sieveops.bench.report import Report, format_time

_PEER_COLOR = "#b5b9c0"
_COLORS = ("#1a6fd4", "#e08a1e", "#2e9e6b", "#9a55c9")
_MOST_NAMED_PEERS = 4
_INCHES_A_BAR = 0.16
_PHRASES = {"shared": "shared picks", "host": "host time of an eager step"}
_WORDS = {"h": "{} heads", "i": "{} index heads", "b": "batch {}", "n": "{} rows each", "t": "{} rows", "c": "{} keys"}


def check_plot(path: Path) -> None:
    """Raises now what `plot` would raise after the run."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError as error:
        raise ValueError("--plot needs matplotlib: pip install 'sieveops[plot]'") from error
    kinds = FigureCanvasBase.get_supported_filetypes()
    if path.suffix[1:].lower() not in kinds:
        raise ValueError(f"--plot must end in one of {', '.join(kinds)}; got {str(path)!r}")


def plot(report: Report, path: Path, metadata: dict[str, str] | None = None) -> None:
    """Times span decades, so each row's bars are scaled to its longest and labelled in microseconds."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    by_row: dict[str, list[Record]] = {}
    for record in report.records:
        if record.microseconds and not record.error:
            by_row.setdefault(record.name, []).append(record)
    timed = [record for records in by_row.values() for record in records]
    backends = dict.fromkeys(record.backend for record in timed)
    colors = {backend: _COLORS[index % len(_COLORS)] for index, backend in enumerate(backends)}

    figure = Figure(layout="constrained")
    axes = figure.subplots()
    middles, end = [], 0.0
    for records in by_row.values():
        bars = _draw_row(axes, records, end, colors)
        middles.append(end + (bars - 1) / 2)
        end += bars + 0.7
    figure.set_size_inches(8.5, 1.3 + _INCHES_A_BAR * end)
    axes.set_yticks(middles, list(map(in_words, by_row)), fontsize=9)
    axes.set(xticks=[], xlim=(0, 1.26), ylim=(end - 0.7, -1))
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle(f"Time of one call on {report.machine['device']} (shorter is faster)", fontsize=11)

    legend = {"sieveops" if name == AUTO else f"sieveops, {name}": color for name, color in colors.items()}
    peers = dict.fromkeys(name for each in timed if each.peer_microseconds for name in (each.peer or "").split("+"))
    if peers:
        legend[" / ".join(peers) if len(peers) <= _MOST_NAMED_PEERS else "the fastest peer"] = _PEER_COLOR
    handles = [Patch(color=color, label=label) for label, color in legend.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=150, metadata=metadata)


def in_words(name: str) -> str:
    """Spells "step-h16-b8" as "step, 16 heads, batch 8"."""
    parts = [_PHRASES.get(part, part) for part in name.replace("prefill-", "prefill ").split("-")]
    return ", ".join(
        _WORDS[part[0]].format(part[1:].upper()) if re.fullmatch(r"[hibntc]\d+k?", part) else part for part in parts
    )


def _draw_row(axes: Any, records: list[Record], top: float, colors: dict[str, str]) -> int:
    """Returns the number of bars."""
    peers = {record.peer: record.peer_microseconds for record in records if record.peer_microseconds}
    bars = [(time, _PEER_COLOR, f"  {name}" if len(peers) > 1 else "") for name, time in peers.items()]
    for record in records:
        assert record.microseconds is not None
        bars.append((record.microseconds, colors[record.backend], f"  {record.speedup:.2f}x" if record.speedup else ""))
    longest = max(time for time, _, _ in bars)
    for index, (time, color, remark) in enumerate(bars):
        axes.barh(top + index, time / longest, height=0.92, color=color)
        style = {"color": "#555555"} if color == _PEER_COLOR else {"color": color, "fontweight": "bold"}
        label = f"{format_time(time)} \N{MICRO SIGN}s{remark}"
        axes.text(time / longest + 0.008, top + index, label, va="center_baseline", fontsize=8, **style)
    return len(bars)
