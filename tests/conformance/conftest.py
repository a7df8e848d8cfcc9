import pytest

from sieveops._dispatch.interface import FEATURES
from sieveops.dispatch import Backend, Support, backends, hookimpl, register_plugin, unregister_plugin


@pytest.fixture
def fake_backend():
    """Registers a backend named "fake", whose one op is `kernel(call, right)`; `right` is the torch backend's."""
    plugins = []

    def register(op, kernel, support=None):
        right = getattr(backends()["torch"], op)

        class Fake(Backend):
            name, features = "fake", FEATURES

            def supports_combination(self, combination):
                return support(combination) if support else Support.yes(-1)

            @hookimpl
            def sieveops_backends(self):
                return [self]

        plugins.append(Fake())
        setattr(plugins[-1], op, lambda call: kernel(call, right))
        register_plugin(plugins[-1])

    yield register
    for plugin in plugins:
        unregister_plugin(plugin)
