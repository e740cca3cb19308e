"""The programs of the suite `learned`, with every gradient, against their formulas."""

import functools
import math
import sys

import attn
import pytest
import support
import torch
from support import ROOT, assert_accurate, assert_gradients, scores_of

sys.path.insert(0, str(ROOT))
from bench.learned import FOLDER, SHAPES, Variants


def attend(mask, q, k, v, edit=None, weigh=None):
    sizes = *q.shape[:3], k.shape[2]
    places = torch.meshgrid([torch.arange(n, device=q.device) for n in sizes], indexing="ij")
    s = scores_of(q, k, None)
    s = edit(s, *places).to(q.dtype) if edit else s
    s = s.masked_fill(~mask(*places), -math.inf) if mask else s
    return support.weigh(weigh(s).to(q.dtype) if weigh else s.softmax(-1), v)


@pytest.mark.parametrize("name", SHAPES)
def test_variant(device, name):
    n = 650 if device == "cuda" else 154
    variant = getattr(Variants(2, 2, n, SHAPES[name][3], device), name)()
    kernel = attn.load(FOLDER / f"{name}.attn")

    def run(*learned):
        outputs = kernel(*learned, **variant.fixed)
        return outputs[0] if isinstance(outputs, tuple) else outputs

    formula = functools.partial(variant.formula, functools.partial(attend, variant.mask))
    exact = formula(*[x.double() for x in variant.learned])
    assert_accurate(run(*variant.learned), exact, formula(*variant.learned))
    assert_gradients(run, formula, *variant.learned)
