"""Keeps the latest H100 results in docs/results, and generates every published figure from them."""
