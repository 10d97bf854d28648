"""Results as Markdown tables, for the terminal and for the manual."""

import os
import platform
import re
import statistics
from dataclasses import dataclass, field
from pathlib import Path

REPO = Path(__file__).parent.parent
PAGE = REPO / "docs" / "benchmark.md"


@dataclass
class Table:
    columns: list
    rows: list = field(default_factory=list)
    chart: tuple | None = None  # A file name, an axis label, and {panel: {bar: value}}.

    def markdown(self):
        lines = [self.columns, ["---"] * len(self.columns), *self.rows]
        return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


class Goals(Table):
    def __init__(self):
        super().__init__(["goal", "measured", "met"])

    def add(self, goal, measured, met):
        self.rows.append([goal, measured, "yes" if met else "**no**"])


def percentile(samples, share):
    return sorted(samples)[min(len(samples) - 1, int(len(samples) * share))]


def alternate(measures, rounds):
    """The median of each measure, taken in turns so that a noisy moment hits all alike."""
    samples = {name: [] for name in measures}
    for _ in range(rounds):
        for name, measure in measures.items():
            samples[name].append(measure())
    return {name: statistics.median(taken) for name, taken in samples.items()}


def hardware():
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    processor = model[1] if model else platform.machine()
    system = f"{platform.system()}, Python {platform.python_version()}"
    return f"{os.cpu_count()} cores ({processor}), {system}."


def publish(suite, tables):
    parts = [hardware() + "\n"]  # Each suite names its own, since it may be published alone.
    for table in tables:
        parts.append(table.markdown())
        if table.chart:
            _draw(*table.chart)
            parts.append(f"![{table.chart[1]}]({table.chart[0]})\n")
    text = "\n".join(parts)
    pattern = re.compile(rf"(<!-- {suite} -->\n).*?(<!-- end -->)", re.DOTALL)
    PAGE.write_text(pattern.sub(lambda found: found[1] + text + found[2], PAGE.read_text()))


def _draw(name, label, panels):
    import matplotlib

    matplotlib.use("svg")
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "genswap"})
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(1, len(panels), figsize=(5 * len(panels), 2.8), squeeze=False)
    for plot, (title, bars) in zip(axes[0], panels.items(), strict=True):
        colors = ["#1f6feb" if bar.startswith("genswap") else "#9aa4b2" for bar in bars]
        drawn = plot.barh(list(bars), list(bars.values()), color=colors)
        plot.bar_label(
            drawn, [f"{v:,.0f}" if v > 100 else f"{v:.1f}" for v in bars.values()], padding=3
        )
        plot.set(title=title, xlabel=label)
        plot.invert_yaxis()
        plot.margins(x=0.18)
        plot.spines[["top", "right"]].set_visible(False)
    figure.tight_layout()
    figure.savefig(PAGE.parent / name, metadata={"Date": None, "Creator": None})
