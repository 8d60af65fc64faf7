import os

import pytest


@pytest.fixture(params=range(int(os.environ.get("TENSIDE_TEST_SEEDS", 1))), ids="seed{}".format)
def seed(request):
    return request.param
