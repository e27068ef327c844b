import gguf
import numpy as np
import pytest

from crosstie.core.graph.formats import FORMATS


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_each_format_decodes_as_the_gguf_package_does(dtype):
    raw = np.random.default_rng(0).integers(0, 256, (64, 4 * dtype.itemsize), dtype=np.uint8)
    with np.errstate(all="ignore"):
        expected = gguf.quants.dequantize(raw, gguf.GGMLQuantizationType[dtype.name])
        got = FORMATS[dtype].read(FORMATS[dtype].weight, raw)
    finite = np.isfinite(expected)
    assert finite.mean() > 0.8
    np.testing.assert_allclose(got[finite], expected[finite], rtol=1e-6)
