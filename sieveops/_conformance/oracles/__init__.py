"""What each op means, in plain float64 PyTorch that shares no code with any backend.

An op has a module of its name, with a function of its name that takes its mathematical arguments. Results must equal
what that returns, unless the module has a `rule(got, want, given)`: it takes the results, the oracle's answer and the
call's arguments, raises `Mismatch`, and may return the worst error. A rule is held against the answer of the module's
`reference` where there is one.
"""
