"""The limits of the copy engine's boxes, which the predicates need without importing Triton."""

SMALLEST_BOX = 64  # keys in one copy
