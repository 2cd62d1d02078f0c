"""From embeddings to clusters and classes."""
