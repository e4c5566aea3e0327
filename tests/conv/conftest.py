import dataclasses

import jax
import numpy as np
import pytest

from jax_ops._src.conv import kernels
from jax_ops._src.conv.passes import KERNEL
from jax_ops._src.im2col import cuda as patch_calls
from jax_ops._src.im2col import reference as patch_reference
from tests import oracles


def mend(p, result, by_source):
    """Does the least that `kernels.mend` promises, with the oracle."""
    options = dataclasses.asdict(p.window) | {"groups": p.groups}
    del options["size"]

    def on_host(result, *arrays):
        others = [a for place, a in enumerate(arrays) if place != p.wanted]
        suspects = others if by_source else [arrays[KERNEL]]
        if p.wanted != KERNEL and all(np.isfinite(a).all() for a in suspects):
            return result
        with np.errstate(invalid="ignore"):
            y, gradients = oracles.conv.conv(*arrays[:2], cotangent=arrays[2], **options)
        exact = (*gradients, y)[p.wanted].astype(result.dtype)
        return np.where(np.isfinite(result), result, exact)

    arrays = (result if place == p.wanted else a for place, a in enumerate(p.arrays))
    return jax.pure_callback(on_host, jax.typeof(result), result, *arrays)


@pytest.fixture(params=["references", pytest.param("kernels", marks=pytest.mark.gpu)])
def patch_ops(request, monkeypatch):
    """Without a GPU, references stand in for the kernels around cuDNN and the matrix product."""
    if request.param == "references":
        monkeypatch.setattr(kernels, "mend", mend)
        for name in ("im2col", "col2im"):
            function = getattr(patch_reference, name)
            monkeypatch.setattr(patch_calls, name, lambda *args, f=function: f(*args)[0])
    return request.param
