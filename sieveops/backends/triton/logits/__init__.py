"""`indexer_logits` and `indexer_topk`."""
