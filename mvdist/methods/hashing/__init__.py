"""Cross-view hashing: UCCH without labels, and NRCH with noisy ones."""
