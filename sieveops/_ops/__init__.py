"""What each op means: its signature, checks and shape function. One file an op."""
