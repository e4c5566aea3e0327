import pytest

from tests.helpers import assert_close
from tests.paths import CASES


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_kernels_agree_with_the_lowering(case):
    assert_close(case.run("cuda"), case.run("xla"))
