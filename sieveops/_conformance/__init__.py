"""The conformance suite. `sieveops.conformance` is the public part."""
