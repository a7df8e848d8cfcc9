"""The training ops."""
