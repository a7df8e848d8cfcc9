"""`sparse_attention`."""
