"""The conformance suite: a float64 `oracle`, the accuracy rules in `compare`, and cases that run on any backend."""
