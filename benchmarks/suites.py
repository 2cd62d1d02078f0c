"""The cases of each accuracy table."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.cases import DAMAGES, Baseline, Case, Damaged, NoCount, RidgeBaseline, SweepChoice
from mvdist.config import read_yaml
from mvdist.storage import Location

JOBS = Path(__file__).parents[1] / "jobs"
PAPER_SETS = ["bdgp", "prokaryotic", "cora", "webkb", "ngs"]
DEVELOPMENT_SETS = [*PAPER_SETS, "handwritten", "scene15", "mnist-usps"]
HELD_OUT_SETS = ["bbcsport", "3sources"]
OTHER_SETS: dict[str, dict[str, Any]] = {
    "handwritten": {"path": "Handwritten.mat"},
    "scene15": {"path": "Scene15.mat", "views": [0, 1]},
    "mnist-usps": {"path": "MNIST_USPS.mat"},
    "bbcsport": {"path": "BBCSport.mat"},
    "3sources": {"path": "3sources3vbigRnSp.mat"},
}
SCARCE = "10% aligned and 50% complete"
PROTOCOLS: dict[str, dict[str, Any]] = {
    "50% aligned": {"simulate.aligned": 0.5},
    "50% complete": {"simulate.complete": 0.5},
    SCARCE: {"simulate.aligned": 0.1, "simulate.complete": 0.5},
    "complete": {},
}


def job_file(name: str) -> dict[str, Any]:
    return read_yaml(Location(JOBS / f"{name}.yaml"))


def rml_paper() -> list[Case]:
    return [Case(name, job_file(f"rml-{name}")) for name in PAPER_SETS]


def classifier_paper(*rates: float) -> list[Case]:
    return [
        Case(
            f"{name}, {rate:.0%} wrong",
            job_file(f"classifier-{name}"),
            {"simulate.label_noise": rate, "method.rml_weight": 1 if rate < 0.3 else 1000},
            ("acc", "precision", "f1"),
        )
        for rate in rates
        for name in PAPER_SETS[:3]
    ]


def default_job(method: str, name: str) -> dict[str, Any]:
    """Only where the data is; nothing that is particular to the set."""
    if name in PAPER_SETS:
        return {"method": {"name": method}, "data": job_file(f"rml-{name}")["data"]}
    return {"method": {"name": method}, "data": OTHER_SETS[name]}


def rml_default(names: list[str]) -> list[Case]:
    return [Case(name, default_job("rml", name)) for name in names]


def baseline(names: list[str]) -> list[Case]:
    return [Baseline(name, default_job("rml", name)) for name in names]


def rml_ablation() -> list[Case]:
    without = {
        "k-means": {"method.clustering": "kmeans"},
        "no neighbours": {"method.neighbour_share": 0},
        "standard scaling": {"method.scaling": "standard"},
    }
    return [
        Case(f"{name}, {change}", default_job("rml", name), keys)
        for change, keys in without.items()
        for name in PAPER_SETS
    ]


def robustness() -> list[Case]:
    return [
        Damaged(
            f"{name}, {damage}",
            default_job("rml", name),
            scores=("acc", "baseline_acc", "nmi_with_missing"),
            damage=damage,
        )
        for damage in DAMAGES
        for name in ("bdgp", "ngs", "handwritten", "mnist-usps")
    ]


def classifier_default(kind: type[Case] = Case) -> list[Case]:
    return [
        kind(
            f"{name}, {rate:.0%} wrong",
            default_job("rml-classifier", name),
            {"simulate.label_noise": rate},
            ("acc", "f1"),
        )
        for rate in (0, 0.5, 0.7)
        for name in PAPER_SETS[:3]
    ]


def drumvc(protocols: list[str], variants: dict[str, dict[str, Any]]) -> list[Case]:
    return [
        Case(
            f"{name}, {protocol}{variant}",
            default_job("drumvc", name),
            PROTOCOLS[protocol] | keys,
            ("acc", "nmi", "partner_acc"),
        )
        for name in ("scene15", "mnist-usps")
        for protocol in protocols
        for variant, keys in variants.items()
    ]


def drumvc_recipe() -> list[Case]:
    changes = {"default": {}, "k-means": {"method.clustering": "kmeans"}, "whiten": {"method.scaling": "whiten"}}
    return [
        Case(f"{name}, {change}", default_job("drumvc", name), PROTOCOLS["50% aligned"] | keys)
        for name in DEVELOPMENT_SETS + HELD_OUT_SETS
        for change, keys in changes.items()
    ]


def sweep_choice(names: list[str], **sweep: Any) -> list[Case]:
    scores = "default", "chosen", "unguarded", "mean", "best"
    return [SweepChoice(name, default_job("rml", name), scores=scores, **sweep) for name in names]


def hashing() -> list[Case]:
    return [
        Case(
            f"{method}, λ={weight}, {rate:.0%} wrong",
            job_file(f"{method}-wiki"),
            {"method.rml_weight": weight, "simulate.label_noise": rate},
            ("map_I_to_T", "map_T_to_I"),
        )
        for method, rate in (("ucch", 0), ("nrch", 0), ("nrch", 0.5))
        for weight in (0.1, 0)
    ]


SUITES: dict[str, Callable[[], list[Case]]] = {
    "rml-paper": rml_paper,
    "rml": lambda: rml_default(DEVELOPMENT_SETS),
    "rml-held-out": lambda: rml_default(HELD_OUT_SETS),
    "rml-ablation": rml_ablation,
    "baseline": lambda: baseline(DEVELOPMENT_SETS + HELD_OUT_SETS),
    "sweep-choice": lambda: sweep_choice(DEVELOPMENT_SETS + HELD_OUT_SETS),
    "sweep-choice-ratios": lambda: sweep_choice(PAPER_SETS, file="rml-ratios.yaml", trials=7),
    "no-count": lambda: [
        NoCount(name, default_job("rml", name), scores=("ari", "ari_estimated", "count"))
        for name in DEVELOPMENT_SETS + HELD_OUT_SETS
    ],
    "robustness": robustness,
    "classifier-paper": lambda: classifier_paper(0.5),
    "classifier-paper-other-rates": lambda: classifier_paper(0, 0.7),
    "classifier": classifier_default,
    "classifier-baseline": lambda: classifier_default(RidgeBaseline),
    "drumvc": lambda: drumvc(list(PROTOCOLS), {"": {}}),
    "drumvc-paper": lambda: drumvc(list(PROTOCOLS)[:3], {"": {"method.preset": "paper"}}),
    "drumvc-ablation": lambda: drumvc(
        [SCARCE], {f", no {loss}": {f"method.{loss}": False} for loss in ("mil", "umr", "drc")}
    ),
    "drumvc-recipe": drumvc_recipe,
    "drumvc-cap": lambda: drumvc(["50% aligned"], {", 512 landmarks": {"method.landmarks": 512}}),
    "hashing": hashing,
}
