"""Benchmark results. Each formats as a row of the table that `./dev bench` prints."""

from __future__ import annotations

from dataclasses import dataclass

HEADER = "| workload | rowmill | reference | ratio | target | peak memory |\n|---|---|---|---|---|---|"


def _format_row(*cells: str, peak_megabytes: float | None) -> str:
    return f"| {' | '.join(cells)} | {f'{peak_megabytes:.0f} MB' if peak_megabytes else ''} |"


def _format_target(target: str, is_met: bool) -> str:
    return f"{target}, {'met' if is_met else 'MISSED'}"


@dataclass
class RateComparison:
    workload: str
    unit: str
    rate: float
    reference: str
    reference_rate: float
    target: float | None
    peak_megabytes: float

    @property
    def ratio(self) -> float:
        return self.rate / self.reference_rate

    def __str__(self) -> str:
        rates = f"{self.rate:,.0f} {self.unit}/s", f"{self.reference}: {self.reference_rate:,.0f}/s"
        target = _format_target(f"{self.target:g}x", self.ratio >= self.target) if self.target else ""
        return _format_row(self.workload, *rates, f"{self.ratio:.2f}x", target, peak_megabytes=self.peak_megabytes)


@dataclass
class Measurement:
    workload: str
    value: float
    unit: str
    upper_bound: float | None = None
    lower_bound: float | None = None
    peak_megabytes: float | None = None

    def __str__(self) -> str:
        target = (
            _format_target(f"under {self.upper_bound:,g}", self.value < self.upper_bound) if self.upper_bound else ""
        )
        target += _format_target(f"{self.lower_bound:,g}", self.value >= self.lower_bound) if self.lower_bound else ""
        value = f"{self.value:,.{0 if self.value >= 20 else 1}f} {self.unit}"
        return _format_row(self.workload, value, "", "", target, peak_megabytes=self.peak_megabytes)
