import pytest
import torch


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Makes it the default device, as the originals' own tests do."""
    torch.manual_seed(0)
    with torch.device(request.param):
        yield request.param
