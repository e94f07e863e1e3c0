"""Plots the masquerade experiments: pooled ROC curves, and each user's ROC areas."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from picket.training.papers.masquerade import (
    INDIVIDUAL_SETTING,
    ONLINE_INDIVIDUAL_SETTING,
    ONLINE_NO_CARRY_OVER_SETTING,
    ONLINE_SETTING,
    PROTOCOL_TITLES,
    ExperimentResult,
    ExperimentRun,
    ScoredBlocks,
)

_DEFAULT_METHOD_STYLES = {
    "default": ("black", "-"),
    INDIVIDUAL_SETTING: ("grey", "-"),
    ONLINE_SETTING: ("#d55e00", "-"),
    ONLINE_NO_CARRY_OVER_SETTING: ("#d55e00", ":"),
    ONLINE_INDIVIDUAL_SETTING: ("grey", ":"),
}
_COLOUR_BY_METHOD_SUFFIX = {
    "binary": "#0072b2",
    "counts": "#56b4e9",
    "bernoulli": "#009e73",
    "multinomial": "#cc79a7",
}
_METRIC_LABELS = {"roc_area": "ROC area", "roc_5": "ROC-5", "roc_1": "ROC-1"}


def save_plots(
    runs: Sequence[ExperimentRun], results: Sequence[ExperimentResult], output_directory: Path
) -> list[Path]:
    """Write one ROC plot per protocol and a per-user plot for 1v49. Return the PNG files' paths."""
    figures = {}
    for protocol in PROTOCOL_TITLES:
        protocol_runs = [run for run in runs if run.protocol == protocol]
        figures[f"masquerade-roc-{protocol}.png"] = _plot_roc_curves(protocol_runs)
    one_vs_49_results = [result for result in results if result.protocol == "1v49"]
    figures["masquerade-users-1v49.png"] = _plot_user_metrics(one_vs_49_results)
    output_directory.mkdir(parents=True, exist_ok=True)
    for filename, figure in figures.items():
        figure.savefig(output_directory / filename, dpi=110)
    return [output_directory / filename for filename in figures]


def _get_line_style(setting: str) -> dict[str, Any]:
    if setting in _DEFAULT_METHOD_STYLES:
        colour, line_style = _DEFAULT_METHOD_STYLES[setting]
        return {"color": colour, "linestyle": line_style, "linewidth": 2.2}
    colour = _COLOUR_BY_METHOD_SUFFIX[setting.rpartition("-")[2]]
    line_style = "-" if setting.startswith("one-class") else "--"
    return {"color": colour, "linestyle": line_style, "linewidth": 1.2}


def _plot_roc_curves(runs: Sequence[ExperimentRun]) -> Figure:
    figure = Figure(figsize=(13, 5), layout="constrained")
    figure.suptitle(f"{PROTOCOL_TITLES[runs[0].protocol]}: ROC curves, one threshold for all users")
    full_axes, zoomed_axes = figure.add_subplot(1, 2, 1), figure.add_subplot(1, 2, 2)
    for run in runs:
        curve = ScoredBlocks.concatenate_blocks(list(run.users.values())).compute_roc_curve()
        full_axes.plot(*curve, label=run.setting, **_get_line_style(run.setting))
        zoomed_axes.plot(*curve, **_get_line_style(run.setting))
    _format_roc_axes(full_axes, max_false_alarms=1)
    _format_roc_axes(zoomed_axes, max_false_alarms=0.05)
    figure.legend(loc="outside right center", frameon=False)
    return figure


def _format_roc_axes(axes: Axes, max_false_alarms: float) -> None:
    axes.set(xlabel="False alarms", ylabel="Hits", xlim=(0, max_false_alarms), ylim=(0, 1.005))
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.grid(alpha=0.3)


def _plot_user_metrics(results: Sequence[ExperimentResult]) -> Figure:
    figure = Figure(figsize=(13, 5), layout="constrained")
    figure.suptitle("1v49: a dot for each user, a bar for the mean")
    for column, (metric, label) in enumerate(_METRIC_LABELS.items()):
        axes = figure.add_subplot(1, len(_METRIC_LABELS), column + 1)
        for row, result in enumerate(results):
            values = [getattr(metrics, metric) for metrics in result.users.values()]
            y_positions = row + np.linspace(-0.25, 0.25, len(values))
            colour = _get_line_style(result.setting)["color"]
            axes.scatter(values, y_positions, s=10, alpha=0.6, color=colour)
            axes.vlines(np.mean(values), row - 0.4, row + 0.4, color="#d55e00")
        axes.set_yticks(range(len(results)), [result.setting for result in results])
        axes.tick_params(labelleft=column == 0)
        axes.set(xlabel=label, ylim=(len(results) - 0.5, -0.5))
        axes.grid(axis="x", alpha=0.3)
    return figure
