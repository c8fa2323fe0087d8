"""How much time each policy wastes under failures, in a seeded simulation of the daemon's own code."""

import json
import math
import subprocess
from typing import Any

from bench import svg
from bench.harness import ROOT, Bench, built_program

BEST = "best fixed"
WITHIN = 1.1

# Each plotted policy's colour, width and dashes.
LINES = {
    BEST: ("#c8c8c8", 7, "none"),
    "auto": ("#0072b2", 2.5, "none"),
    "auto, prior 10x high": ("#0072b2", 1.5, "7 4"),
    "auto, prior 10x low": ("#0072b2", 1.5, "2 3"),
    "every 1000 steps": ("#e69f00", 2.5, "none"),
    "every 30 minutes": ("#cc3311", 2.5, "none"),
}
PANEL_WIDTH, PANEL_HEIGHT, MARGIN = 320, 260, 65
WASTE_TICKS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1)

Json = dict[str, Any]


def run(bench: Bench) -> None:
    result = json.loads(
        subprocess.run([built_program("ckptd_policy_simulation")], check=True, stdout=subprocess.PIPE).stdout
    )
    bench.report.note(
        f"Jobs of {_duration(result['job_s'])} that start with no history, with at least "
        f"{result['least_failures']:,} exponential failures per MTBF. A step takes {result['step_s']:g} s "
        f"and a snapshot {result['stall_s']:g} s; training loses {result['write_slowdown']:.0%} of a write's "
        f"duration. Auto keeps within {result['disk_share']:.0%} of the disk's time, while the best fixed "
        'interval is free of that limit. "defaults" is auto with its default prior, and every 1000 steps too.'
    )
    for scenario in result["scenarios"]:
        write = f"a write of {scenario['write_s']:g} s"
        points = {f"MTBF {_duration(point['mtbf_s'])}": point for point in scenario["points"]}
        shares = {name: point["wasted"] for name, point in points.items()}
        ratios = {
            name: {p: w / row[BEST] for p, w in row.items() if p != BEST} for name, row in shares.items()
        }
        best = {
            name: {"interval, s": point["best_interval_s"], "wasted, %": 100 * point["wasted"][BEST]}
            for name, point in points.items()
        }
        bench.report.figures(f"The best fixed interval in hindsight, {write}", best)
        bench.report.figures(f"Wasted time over that of the best fixed interval, {write}", ratios)
        worst = max(row["auto"] for row in ratios.values())
        bench.report.at_most(f"auto over the best fixed interval at worst, {write}", worst, WITHIN)
    (ROOT / "docs" / "policy.svg").write_text(_plot(result["scenarios"]))


def _duration(seconds: float) -> str:
    unit, size = next(item for item in (("d", 86400), ("h", 3600), ("min", 60)) if seconds >= item[1])
    return f"{seconds / size:g} {unit}"


def _panel(scenario: Json, left: float) -> list[str]:
    """Both axes are logarithmic."""
    points = scenario["points"]
    top, bottom, middle = 35, 35 + PANEL_HEIGHT, left + PANEL_WIDTH / 2
    first, last = points[0]["mtbf_s"], points[-1]["mtbf_s"]
    xs = [left + PANEL_WIDTH * math.log(point["mtbf_s"] / first, last / first) for point in points]

    def y(share: float) -> float:
        return top + PANEL_HEIGHT * math.log(share, WASTE_TICKS[0])

    parts = [
        svg.text(middle, top - 14, f"Wasted time when a write takes {scenario['write_s']:g} s"),
        svg.text(middle, bottom + 38, "mean time between failures"),
    ]
    for tick in WASTE_TICKS:
        parts.append(svg.line([(left, y(tick)), (left + PANEL_WIDTH, y(tick))], "#e8e8e8"))
        parts.append(svg.text(left - 8, y(tick) + 4, f"{100 * tick:g}%", "end"))
    parts += [
        svg.text(x, bottom + 18, _duration(point["mtbf_s"])) for x, point in zip(xs, points, strict=True)
    ]
    for name, style in LINES.items():
        parts.append(svg.line([(x, y(p["wasted"][name])) for x, p in zip(xs, points, strict=True)], *style))
    return parts


def _plot(scenarios: list[Json]) -> str:
    legend = len(scenarios) * (MARGIN + PANEL_WIDTH) + 25
    parts = []
    for index, scenario in enumerate(scenarios):
        parts += _panel(scenario, MARGIN + index * (MARGIN + PANEL_WIDTH))
    for index, (name, style) in enumerate(LINES.items()):
        y = 45 + 22 * index
        parts += [
            svg.line([(legend, y), (legend + 28, y)], *style),
            svg.text(legend + 36, y + 4, name, "start"),
        ]
    return svg.picture(legend + 175, PANEL_HEIGHT + 90, parts)
