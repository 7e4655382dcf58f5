"""One figure of a benchmark, beside its baselines from the same run."""

import json
import operator
import os
from typing import NamedTuple

# Names a file that each figure is added to, as a line of JSON.
FILE_VARIABLE = "BENCHMARK_FIGURES"


class Figure(NamedTuple):
    name: str
    ours: float
    baselines: dict[str, float]
    # The bound on the ratio to the best baseline: an upper one, unless higher is better.
    target: float | None = None
    higher_is_better: bool = False
    # An upper bound on our figure itself.
    limit: float | None = None

    @property
    def ratio(self) -> float | None:
        best = (max if self.higher_is_better else min)(self.baselines.values(), default=0)
        return self.ours / best if best else None

    def __str__(self) -> str:
        cells = [f"{self.name:52}{_number(self.ours):>9}"]
        cells.append(", ".join(f"{name} {_number(x)}" for name, x in self.baselines.items()))
        if self.ratio is not None:
            cells.append(f"ratio {self.ratio:.3f}")
            if self.target is not None:
                met = (operator.ge if self.higher_is_better else operator.le)(
                    self.ratio, self.target
                )
                cells.append(_verdict("target", self.target, met))
        if self.limit is not None:
            cells.append(_verdict("limit", self.limit, self.ours <= self.limit))
        return " | ".join(filter(None, cells))


def _verdict(kind: str, bound: float, met: bool) -> str:
    return f"{kind} {bound:.3g}: {'met' if met else 'MISSED'}"


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def report(
    name: str,
    ours: float,
    baselines: dict[str, float],
    target: float | None = None,
    higher_is_better: bool = False,
    limit: float | None = None,
) -> None:
    figure = Figure(name, ours, baselines, target, higher_is_better, limit)
    print(figure, flush=True)
    if path := os.environ.get(FILE_VARIABLE):
        with open(path, "a") as file:
            print(json.dumps(figure._asdict()), file=file)
