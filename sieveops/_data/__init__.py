"""The data that ops work on: batches, caches and their formats."""
