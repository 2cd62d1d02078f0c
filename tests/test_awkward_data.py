"""Degenerate data gives finite results, or a message that names the cause."""

import numpy as np
import pytest
from scipy import sparse

import mvdist
from mvdist.data.arrays import from_arrays
from mvdist.errors import MvdistError
from tests.support import blobs, fit, plan_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize("method", ["rml", "rml-classifier", "drumvc", "ucch"])
@pytest.mark.parametrize("view", [sparse.csr_array((30, 300)), np.full((30, 300), 3.0)], ids=["empty", "constant"])
def test_a_wide_view_that_never_varies(method, view):
    views, labels = blobs(30)
    assert np.isfinite(fit(method, from_arrays([*views, view], labels), train__steps=2).metrics["loss"])


@pytest.mark.parametrize("method", ["rml", "drumvc"])
def test_periodic_scores_with_a_view_that_their_sample_misses(method, monkeypatch):
    monkeypatch.setattr("mvdist.training.result._PERIODIC_ROWS", 50)
    views, labels = blobs(dims=(12, 7, 5))
    present = np.ones((150, 3), bool)
    present[plan_of(method).splits.train.sample(50, 0), 2] = False
    result = fit(method, from_arrays(views, labels, present=present), train__steps=2, train__eval_every=1)
    assert result.history[0].metrics["periodic/acc"] > 0.6


def test_huge_unscaled_values_are_refused():
    views, _ = blobs(30)
    with pytest.raises(MvdistError, match="too large"):
        fit("rml", from_arrays([views[0] * 1e30, views[1]]), method__scaling="none")


def test_reclustering_refuses_rows_that_it_cannot_embed():
    views, _ = blobs(30)
    model = mvdist.RML(3, steps=2, settings={"scaling": "none", "input_share": 0}).fit(views)
    with pytest.raises(MvdistError, match="none has the view"):
        model.recluster([views[0], None], 2)
    with pytest.raises(MvdistError, match="non-finite embeddings"):
        model.recluster([views[0] * 1e30, views[1]], 2)
