"""The one training loop, and the job that describes a run."""
