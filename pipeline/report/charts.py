"""The report's charts, as SVG that needs no script."""

import io
from collections.abc import Mapping, Sequence

import numpy as np
from markupsafe import Markup
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter, PercentFormatter
from numpy.typing import ArrayLike

_INK, _ACCENT, _WARNING, _GOOD, _FAINT, _RULE = "#000000", "#1766b5", "#c2410c", "#15703c", "#9aa5b1", "#dde2e7"
# Each colour gives way to a variable of the style sheet, so that the charts follow dark mode.
_VARIABLES = {_INK: "ink", _ACCENT: "accent", _WARNING: "warning", _GOOD: "good", _FAINT: "faint", _RULE: "rule"}
_MOST_POINTS = 1500


def _axes(x: str, y: str, size: tuple[float, float] = (4.4, 3.3)) -> Axes:
    """Narrow enough for the text to stay legible on a phone."""
    axes = Figure(figsize=size, layout="constrained").subplots()
    axes.set(xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _svg(axes: Axes) -> Markup:
    figure, text = axes.get_figure(root=True), io.StringIO()
    assert figure is not None
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "recause"}):
        blank = dict.fromkeys(["Date", "Creator", "Format", "Type"])
        figure.savefig(text, format="svg", transparent=True, metadata=blank)
    svg = text.getvalue()[text.getvalue().index("<svg") :]
    for colour, variable in _VARIABLES.items():
        svg = svg.replace(colour, f"var(--{variable})")
    # matplotlib escapes the text that it draws.
    return Markup(svg)


def accuracy_against_popularity(points: Mapping[str, tuple[float, float]], winner: str, accuracy: str) -> Markup:
    """Labels stand in a column at the right, in the order of accuracy, so that close points stay readable."""
    axes = _axes("Training clicks of the items listed", accuracy, (4.3, max(3.3, 0.19 * len(points) + 0.8)))
    for place, (name, (x, y)) in enumerate(sorted(points.items(), key=lambda point: point[1][1])):
        colour = _WARNING if name == winner else _INK
        axes.scatter(x, y, color=colour if name == winner else _ACCENT, zorder=3)
        line = {"arrowstyle": "-", "color": _RULE, "relpos": (0, 0.5)}
        label = 1.03, (place + 0.5) / len(points)
        axes.annotate(name, (x, y), label, textcoords="axes fraction", c=colour, va="center", size=10, arrowprops=line)
    return _svg(axes)


def concentration(shares: Mapping[str, ArrayLike]) -> Markup:
    """Each curve is the running share of clicks over the items, from the most popular in training down."""
    axes = _axes("Items, most popular in training first", "Share of clicks")
    for (name, curve), colour in zip(shares.items(), (_INK, _GOOD, _ACCENT, _WARNING), strict=False):
        running = np.concatenate([[0], np.asarray(curve)])
        at = np.unique(np.linspace(0, len(running) - 1, 200).astype(int))
        axes.plot(at / at[-1], running[at], label=name, color=colour)
    axes.plot([0, 1], [0, 1], ":", color=_FAINT, label="even")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False)
    return _svg(axes)


def likes_against_clicks(clicks: ArrayLike, likes: ArrayLike, suspect: ArrayLike, *, rates: bool) -> Markup:
    axes = _axes("Clicks per impression" if rates else "Clicks", "Likes per click")
    x, y, marked = np.asarray(clicks), np.asarray(likes), np.asarray(suspect)
    step = 1 + len(x) // _MOST_POINTS
    axes.scatter(x[::step], y[::step], s=9, color=_ACCENT, alpha=0.35, linewidths=0)
    axes.scatter(x[marked], y[marked], s=18, color=_WARNING)
    if not rates:
        axes.set_xscale("log")
        axes.xaxis.set(major_formatter=FuncFormatter(lambda value, _: f"{value:g}"), minor_formatter=NullFormatter())
    return _svg(axes)


def training_curve(losses: Sequence[float], values: Sequence[float], kept: int) -> Markup:
    axes = _axes("Epoch", "", (3.2, 2.1))
    axes.plot(range(1, len(values) + 1), values, color=_ACCENT)
    axes.axvline(kept, color=_WARNING, linestyle=":")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    loss_axes = axes.twinx()
    loss_axes.plot(range(1, len(losses) + 1), losses, color=_FAINT)
    loss_axes.set_axis_off()
    return _svg(axes)
