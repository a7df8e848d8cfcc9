import pytest
import torch


def pytest_collection_modifyitems(items):
    capability = torch.cuda.get_device_capability() if torch.cuda.is_available() else None
    for item in items:
        if item.get_closest_marker("gpu") and capability is None:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))
        if item.get_closest_marker("sm90") and capability != (9, 0):
            item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU"))
