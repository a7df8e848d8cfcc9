"""The optional packages, some of which vendors publish under names of their own."""

from importlib import metadata

_OTHER_NAMES = {
    "triton": ("triton-ascend", "triton-rocm", "pytorch-triton", "pytorch-triton-rocm"),
    "deep-gemm": ("sgl-deep-gemm",),
    "flash-mla": ("sgl-flash-mla",),
}


def installed_builds(package: str) -> dict[str, str]:
    """The version of each installed distribution that provides a package, by its name. Nothing is imported."""
    names = (package, *_OTHER_NAMES.get(package, ()))
    return {name: found.version for name in names if (found := next(iter(metadata.distributions(name=name)), None))}
