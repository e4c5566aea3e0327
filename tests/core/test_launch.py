"""`launch` of the public headers, on a kernel that is not the library's."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from jax_ops import extend


@pytest.mark.gpu
def test_static_shared_memory_counts_against_the_limit(tmp_path):
    nvcc = shutil.which(os.environ.get("CUDACXX", "nvcc"))
    if nvcc is None:
        pytest.skip("there is no nvcc")
    source, program = Path(__file__).with_name("launch.cu"), tmp_path / "launch"
    flags = ["-std=c++17", "-arch=native", "-I", extend.include_dir()]
    subprocess.run([nvcc, *flags, source, "-o", program], check=True)
    lines = subprocess.check_output([program], text=True).splitlines()
    assert dict(line.split(": ", 1) for line in lines) == {
        "48 KB in all": "right",
        "more only together": "right",
        "the limit": "right",
        "over the limit": "a block needs more shared memory than the device has",
        "small beside large": "right",
        "large beside small": "right",
    }
