import pytest

from sieveops.dispatch import Support, backends


@pytest.fixture
def fake_backend(add_backend):
    """Registers a backend named "fake", whose one op is `kernel(call, right)`; `right` is the torch backend's."""

    def register(op, kernel, support=lambda _: Support.yes(-1)):
        right = getattr(backends()["torch"], op)
        members = {op: lambda _, call: kernel(call, right), "supports_combination": lambda _, each: support(each)}
        add_backend("fake", ops=(), elements=backends()["torch"].elements, **members)

    return register
