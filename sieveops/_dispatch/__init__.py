"""Who runs an op. `sieveops.dispatch` is the public part."""
