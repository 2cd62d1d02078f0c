"""DRUMVC: clustering of views that are missing or unpaired."""
