"""Figures, their targets, and the file that keeps the latest run of each scenario."""

import datetime
import json
import os
import platform
import re
from dataclasses import asdict, dataclass
from pathlib import Path

FILE = Path(__file__).with_name("results.json")


def show(number: float) -> str:
    return f"{number:,.0f}" if abs(number) >= 100 else f"{number:.3g}"


@dataclass
class Figure:
    name: str
    value: float
    unit: str = ""
    least: float | None = None
    most: float | None = None
    samples: list[float] | None = None

    @property
    def met(self) -> bool | None:
        if self.least is None and self.most is None:
            return None
        return (self.least is None or self.value >= self.least) and (self.most is None or self.value <= self.most)

    def __str__(self) -> str:
        bounds = {"at least": self.least, "at most": self.most}
        notes = [f"{word} {show(bound)}" for word, bound in bounds.items() if bound is not None]
        if notes:
            notes.append("met" if self.met else "MISSED")
        if self.samples:
            notes.append(f"[{' '.join(map(show, self.samples))}]")
        return f"  {self.name:<58}{show(self.value):>9} {self.unit:<11}{'  '.join(notes)}".rstrip()


def hardware() -> dict:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "cpu": model[1] if model else platform.machine(),
        "cores": os.cpu_count(),
        "memory_gb": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30),
        "system": f"{platform.system()} {platform.release().split('-')[0]} {platform.machine()}",
    }


def load() -> dict:
    return json.loads(FILE.read_text()) if FILE.exists() else {}


def save(scenario: str, figures: list[Figure], rounds: int, seconds: float, versions: dict) -> None:
    """Each scenario carries its own hardware and versions, because they may be run apart."""
    rows = [asdict(figure) | {"met": figure.met} for figure in figures]
    entry = {
        "date": datetime.date.today().isoformat(),
        "hardware": hardware(),
        "versions": versions,
        "rounds": rounds,
        "seconds": seconds,
        "figures": {row.pop("name"): {k: v for k, v in row.items() if v not in (None, "")} for row in rows},
    }
    rounded = json.loads(json.dumps(entry), parse_float=lambda text: round(float(text), 3))
    FILE.write_text(json.dumps(load() | {scenario: rounded}, indent=1) + "\n")
