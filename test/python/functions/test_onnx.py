"""Each backend case of ONNX's Attention operator is one call of attn.attention."""

import functools
import math
import warnings

import attn
import pytest
import torch

onnx = pytest.importorskip("onnx")


@functools.cache
def list_cases():
    from onnx.backend.test.case import node

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        __import__("onnx.backend.test.case.node.attention")
    return [case for case in node._NodeTestCases if case.model.graph.node[0].op_type == "Attention"]


def to_tensor(array):
    if array.dtype.name == "bfloat16":
        return torch.tensor(array.astype("float32")).bfloat16()
    return torch.tensor(array)


def run(q, k, v, given=None, past_k=None, past_v=None, lengths=None, **attributes):
    is_flat = q.ndim == 3
    if is_flat:
        counts = [attributes[f"{name}_num_heads"] for name in ("q", "kv", "kv")]
        q, k, v = [
            x.unflatten(2, (n, -1)).transpose(1, 2) for x, n in zip((q, k, v), counts, strict=True)
        ]
    first = 0 if past_k is None else past_k.shape[2]
    if past_k is not None:
        k, v = torch.cat([past_k, k], 2), torch.cat([past_v, v], 2)
    bounds = [attributes.get(f"{side}_window_size", -1) for side in ("left", "right")]
    left, right = [None if bound < 0 else bound for bound in bounds]
    right = 0 if attributes.get("is_causal") else right
    options = {"scale": attributes.get("scale"), "softcap": attributes.get("softcap") or None}
    if given is not None:
        is_mask, missing = given.dtype == torch.bool, k.shape[2] - given.shape[-1]
        padded = torch.nn.functional.pad(given, (0, missing), value=0 if is_mask else -math.inf)
        options["mask" if is_mask else "bias"] = padded
    if lengths is not None or first + q.shape[2] == k.shape[2]:
        options.update(window=(left, right), lengths=None if lengths is None else lengths.int())
    else:
        # Here ONNX's last query does not sit at the last key.
        far = first + torch.arange(q.shape[2])[:, None] - torch.arange(k.shape[2])
        band = (far <= (math.inf if left is None else left)) & (
            -far <= (math.inf if right is None else right)
        )
        options["mask"] = band & options.get("mask", True)
    o = attn.attention(q, k, v, **options)
    return o.transpose(1, 2).flatten(2) if is_flat else o


def test_the_backend_cases(record_property):
    assert len(list_cases()) >= 60
    record_property("cases", len(list_cases()))
    for case in list_cases():
        node, (arrays, outputs) = case.model.graph.node[0], case.data_sets[0]
        given = iter(map(to_tensor, arrays))
        inputs = [next(given) if name else None for name in node.input]
        attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        expected = to_tensor(outputs[0])
        allowed = max(2 * torch.finfo(expected.dtype).eps, 1e-5)
        error = (run(*inputs, **attributes) - expected).abs().max()
        assert error <= allowed, case.name
