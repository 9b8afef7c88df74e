"""Line and scatter charts as inline SVG, so that a report needs no script."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from markupsafe import Markup

from evolens.reporting.rendering import render_template

# In SVG user units.
WIDTH, HEIGHT = 440, 280
RIGHT, TOP, BOTTOM = 416, 12, 234
Y_TITLE_WIDTH = 32  # including the gaps on both sides of the tick labels
CHARACTER_WIDTH = 9  # an upper bound for a tick label's digits


@dataclass(frozen=True)
class Series:
    """One legend entry of a chart. Non-finite points are skipped."""

    name: str
    x: Iterable[float]
    y: Iterable[float]
    # "cloud" is a low-contrast scatter, and "mark" highlights one point.
    style: Literal["line", "dashed", "dots", "cloud", "mark"] = "line"


@dataclass(frozen=True)
class Axis:
    """An axis. `low` and `high` default to the range of the data."""

    title: str
    log: bool = False
    percent: bool = False  # the values are fractions
    integer: bool = False
    low: float | None = None
    high: float | None = None

    def can_plot(self, value: float) -> bool:
        """Return whether `value` is in the domain of the scale."""
        return math.isfinite(value) and (value > 0 or not self.log)

    def compute_ticks(self, values: Sequence[float]) -> list[float]:
        """Return round tick values; the first and the last are the axis limits."""
        low = min(values) if self.low is None else self.low
        high = max(values) if self.high is None else self.high
        if self.log:
            first = math.floor(math.log10(low))
            last = max(math.ceil(math.log10(high)), first + 1)
            mantissas = (1, 2, 5) if last - first <= 2 else (1,)
            exponents = range(first, last + 1)
            ticks = [mantissa * 10.0**exponent for exponent in exponents for mantissa in mantissas]
            start = sum(tick <= low for tick in ticks[1:])
            return ticks[start : max(sum(tick < high for tick in ticks), start + 1) + 1]
        min_step = max(high - low, abs(high) * 1e-2 * (high == low), abs(high) * 1e-4) / 5 or 0.2
        magnitude = 10.0 ** math.floor(math.log10(min_step))
        steps = (mantissa * magnitude for mantissa in (1, 2, 5, 10))
        step = next(step for step in steps if step >= min_step * 0.999)
        step = max(step, 1) if self.integer else step
        first = math.floor(low / step + 1e-9)
        last = max(math.ceil(high / step - 1e-9), first + 1)
        if self.percent and high <= 1 < last * step:  # a constant 100%
            first, last = first - 1, last - 1
        return [index * step for index in range(first, last + 1)]

    def map_value(self, value: float, ticks: Sequence[float], start: int, end: int) -> float:
        """Return the coordinate of `value` on an axis that spans `start` to `end`."""
        scaled, low, high = (math.log(v) if self.log else v for v in (value, ticks[0], ticks[-1]))
        return round(start + (end - start) * (scaled - low) / (high - low), 1)

    def format_tick(self, value: float) -> str:
        """Return a tick's label."""
        if self.percent:
            return f"{100 * value:g}%"
        for factor, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
            if abs(value) >= factor:
                return f"{value / factor:g}{suffix}"
        return f"{value:g}"


def render_chart(series_list: Sequence[Series], x_axis: Axis, y_axis: Axis) -> Markup:
    """Render a figure with a legend; empty markup if no point can be plotted."""
    plots = []
    for series in series_list:
        pairs = zip(series.x, series.y, strict=True)
        if points := [(x, y) for x, y in pairs if x_axis.can_plot(x) and y_axis.can_plot(y)]:
            plots.append((series, points))
    if not plots:
        return Markup()
    x_ticks = x_axis.compute_ticks([x for _, points in plots for x, _ in points])
    y_ticks = y_axis.compute_ticks([y for _, points in plots for _, y in points])
    left = Y_TITLE_WIDTH + CHARACTER_WIDTH * max(len(y_axis.format_tick(y)) for y in y_ticks)
    map_x = partial(x_axis.map_value, ticks=x_ticks, start=left, end=RIGHT)
    map_y = partial(y_axis.map_value, ticks=y_ticks, start=BOTTOM, end=TOP)
    return Markup(
        render_template(
            "chart.html",
            # Deduplicating the rounded coordinates bounds the size of a long series.
            plots=[
                (series, list(dict.fromkeys((map_x(x), map_y(y)) for x, y in points)))
                for series, points in plots
            ],
            x_axis=x_axis,
            y_axis=y_axis,
            x_ticks=[(map_x(tick), x_axis.format_tick(tick)) for tick in x_ticks],
            y_ticks=[(map_y(tick), y_axis.format_tick(tick)) for tick in y_ticks],
            size=(WIDTH, HEIGHT),
            plot_area=(left, RIGHT, TOP, BOTTOM),
        )
    )
