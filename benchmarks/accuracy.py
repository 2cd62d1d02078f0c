"""Accuracy tables on the public data sets: the last step of each seed, with mean, spread and time.

    python -m benchmarks.accuracy rml-paper drumvc --data DIR

Each finished run is kept under --results, so a table resumes, and several processes can share the work.
"""

from __future__ import annotations

import argparse
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock
import numpy as np

from benchmarks.cases import Case
from benchmarks.suites import SUITES


def table(cases: list[Case], data: Path, results: Path, seeds: int, run: bool) -> Iterator[str]:
    for seed in range(seeds if run else 0):
        for case in cases:
            file = _file(results, case, seed)
            try:
                with filelock.FileLock(file.with_suffix(".lock"), timeout=0):
                    if not file.exists():
                        file.write_text(json.dumps(case.measure(data, seed)))
            except filelock.Timeout:
                continue
    yield "| Case | Score, mean ± deviation | Seeds | Seconds |\n|---|---|---|---|"
    for case in cases:
        runs = [json.loads(f.read_text()) for seed in range(seeds) if (f := _file(results, case, seed)).exists()]
        if runs:
            values = {name: [r[name] for r in runs] for name in case.scores if name in runs[0]}
            scores = ", ".join(f"{name} {np.mean(v):.3f} ± {np.std(v):.3f}" for name, v in values.items())
            yield f"| {case.name} | {scores} | {len(runs)} | {np.mean([r['cpu_seconds'] for r in runs]):.1f} |"


def _file(results: Path, case: Case, seed: int) -> Path:
    return results / f"{re.sub(r'[^A-Za-z0-9.=+]+', '-', case.name)}-{seed}.json"


def main(suites: dict[str, Callable[[], list[Case]]], description: str, results: Path, seeds: int) -> None:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suites", nargs="+", choices=list(suites))
    parser.add_argument("--data", type=Path, required=True, help="the folder of the data files")
    parser.add_argument("--results", type=Path, default=results)
    parser.add_argument("--seeds", type=int, default=seeds)
    parser.add_argument("--show", action="store_true", help="print what is finished, and run nothing")
    args = parser.parse_args()
    for suite in args.suites:
        (args.results / suite).mkdir(parents=True, exist_ok=True)
        rows = table(suites[suite](), args.data, args.results / suite, args.seeds, not args.show)
        print(f"\n{suite}\n", *rows, sep="\n", flush=True)


if __name__ == "__main__":
    main(SUITES, __doc__, Path("runs/accuracy"), seeds=5)
