"""Prints results as Markdown as they come, and keeps them for a JSON file and a chart."""

import json
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from bench import svg


@dataclass(frozen=True)
class Target:
    name: str
    measured: float
    bound: str
    met: bool


class Report:
    def __init__(self, name: str, machine: str) -> None:
        self._machine = machine
        self._tables: dict[str, object] = {}
        self._charts: dict[str, Mapping[str, Sequence[float]]] = {}
        self._targets: list[Target] = []
        print(f"\n## {name}\n\n{machine}", flush=True)

    def note(self, text: str) -> None:
        print(f"\n{text}", flush=True)

    def times(
        self, title: str, seconds: Mapping[str, Sequence[float]], size_bytes: int | None = None
    ) -> dict[str, float]:
        """Shows each contender's median and spread, and returns the medians."""
        medians = {name: statistics.median(samples) for name, samples in seconds.items()}
        rows = []
        for name, samples in seconds.items():
            spread = f"{min(samples) * 1e3:.2f} to {max(samples) * 1e3:.2f}"
            rate = [f"{size_bytes / medians[name] / 1e9:.2f}"] if size_bytes else []
            rows.append([name, f"{medians[name] * 1e3:.2f}", spread, str(len(samples)), *rate])
        _print_table(title, ["", "median ms", "range ms", "samples", *(["GB/s"] if size_bytes else [])], rows)
        self._tables[title] = {"seconds": seconds, "size_bytes": size_bytes}
        self._charts[title] = seconds
        return medians

    def figures(self, title: str, rows: Mapping[str, Mapping[str, float]]) -> None:
        """Shows rows of numbers that all have the same columns."""
        columns = list(next(iter(rows.values())))
        cells = [[name, *(f"{row[column]:.4g}" for column in columns)] for name, row in rows.items()]
        _print_table(title, ["", *columns], cells)
        self._tables[title] = rows

    def at_most(self, name: str, measured: float, limit: float) -> None:
        self._targets.append(Target(name, measured, f"at most {limit:.4g}", measured <= limit))

    def at_least(self, name: str, measured: float, limit: float) -> None:
        self._targets.append(Target(name, measured, f"at least {limit:.4g}", measured >= limit))

    def finish(self, file: Path) -> None:
        rows = [
            [t.name, f"{t.measured:.4g}", t.bound, "met" if t.met else "**missed**"] for t in self._targets
        ]
        if rows:
            _print_table("Targets", ["", "measured", "target", "result"], rows)
        targets = [asdict(target) for target in self._targets]
        results = {"machine": self._machine, "tables": self._tables, "targets": targets}
        file.write_text(json.dumps(results, indent=2) + "\n")
        if self._charts:
            file.with_suffix(".times.svg").write_text(svg.bars(self._charts))


def _print_table(title: str, header: list[str], rows: list[list[str]]) -> None:
    lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
    print(f"\n### {title}\n", *lines, sep="\n", flush=True)
