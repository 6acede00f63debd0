import os
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.helpers import WARM, set_environment


@pytest.fixture(scope="module")
def compiled():
    """Compiles in a process of its own, in which Triton is not interpreting."""
    from benchmarks.offline import check_case

    variables = os.environ | {"TRITON_INTERPRET": "0"}
    with ProcessPoolExecutor(1, WARM, set_environment, [variables]) as pool:
        yield lambda *asked, look=check_case: pool.submit(look, *asked).result()
