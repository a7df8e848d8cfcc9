from pathlib import Path

import pytest


@pytest.fixture(params=sorted(Path(__file__).parent.glob("v[0-9]*")), ids=lambda folder: folder.name)
def release(request):
    """The folder that `snapshot.py` wrote with each earlier release."""
    return request.param
