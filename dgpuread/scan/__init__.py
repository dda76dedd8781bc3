"""Datasets and the hybrid scan: prune, fetch, decode and filter."""
