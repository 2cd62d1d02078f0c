"""Sweeps over any job keys, with Ray Tune."""
