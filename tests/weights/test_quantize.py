import numpy as np
import pytest

from wherry.weights import formats
from wherry.weights.quantize import encode

from support.ggufs import decoded
from support.stepping import relative_error

# What the format's bits allow on normal weights, with a little to spare.
ERRORS = {
    formats.F16: 3e-4,
    formats.BF16: 2e-3,
    formats.Q8_0: 0.006,
    formats.FP8: 0.027,
    formats.Q6_K: 0.019,
    formats.Q5_K: 0.038,
    formats.Q5_1: 0.038,
    formats.Q5_0: 0.043,
    formats.Q4_K: 0.074,
}


@pytest.mark.parametrize("format", ERRORS, ids=lambda format: format.name)
def test_the_gguf_package_decodes_what_we_encode(format):
    rows = np.random.default_rng(0).normal(0, 0.02, (64, 1024)).astype(np.float32)
    assert relative_error(decoded(encode(rows, format), format.type_id), rows) < ERRORS[format]


@pytest.mark.parametrize("format", ERRORS, ids=lambda format: format.name)
def test_rows_of_zeros_constants_and_outliers(format):
    rows = np.zeros((4, 256), np.float32)
    rows[1], rows[2], rows[3, 7] = 0.5, -0.5, 300
    found = decoded(encode(rows, format), format.type_id)
    np.testing.assert_allclose(found, rows, rtol=0.02, atol=1e-6)
