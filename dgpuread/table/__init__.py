"""Columns in device memory, and their conversion to and from Arrow."""
