"""Decode context parallelism. `sieveops.dcp` is the public part."""
