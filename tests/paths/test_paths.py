import jax
import pytest

from tests.helpers import assert_close
from tests.paths import CASES


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_kernels_agree_with_the_lowering(case):
    with jax.default_device("cpu"):  # Its loops would wait for a GPU that the workers share.
        expected = case.run("xla")
    assert_close(case.run("cuda"), expected)
