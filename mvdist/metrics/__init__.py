"""Scores of clusters, classes and retrieval."""
