import pytest
import torch

pytest.importorskip("transformers")


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def grad(no_grad):
    with torch.enable_grad():
        yield
