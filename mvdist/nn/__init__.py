"""Tensor building blocks that know nothing of data sets or jobs."""
