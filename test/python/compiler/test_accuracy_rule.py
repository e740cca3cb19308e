"""The rule that other tests go by must be able to fail."""

import pytest
import torch
from support import assert_gradients, dense, distances, normal


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
def test_it_misses_no_small_row(seed, dtype):
    """One query sees the last key, whose gradient is a hundredth of the others'."""
    torch.manual_seed(seed)
    q, k, v = (normal(1, length, 16, dtype=dtype) for length in (1023, 1024, 1024))

    def formula(q, k, v):
        return dense(q, k, v, distances(q, k) >= 0)[0]

    def faulty(q, k, v):
        return formula(q, torch.cat([k[:, :-1], k[:, -1:].detach()], 1), v)

    assert_gradients(formula, formula, q, k, v)
    with pytest.raises(AssertionError, match="missing"):
        assert_gradients(faulty, formula, q, k, v)
