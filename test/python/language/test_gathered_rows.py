"""Rows that loaders copy one by one: gathered ones, and those of small pages."""

import attn
import pytest
import torch
from support import EXAMPLES, assert_accurate, assert_attention, dense, normal, tool

GATHERED = """
kernel gathered[T = f16, C = T, D = 128](
    q: T[G, M, D], k: C[G, N, D], v: C[G, N, D], ids: i32[G, K], counts: i32[G], shift: i32 = 0,
) -> (o: T[G, M, D]):
    for g, rows in parallel(G, tiles(M)):
        query = q[g, rows, :]
        acc, softmax = zeros(rows, D), online_softmax(rows)
        for some in tiles(counts[g]):
            own = ids[g, some] + shift
            weights, acc = softmax.step(dot(query, T(k[g, own, :]).T) * D ** -0.5, acc)
            acc += dot(T(weights), T(v[g, own, :]))
        o[g, rows, :] = T(softmax.normalize(acc))
"""


def take(cache, ids):
    """Rows outside the cache are zero."""
    is_inside = (ids >= 0) & (ids < len(cache))
    return torch.where(is_inside[:, None], cache.half()[ids * is_inside], 0)


def check(device, d=128, dtype=torch.half, offset=0, **options):
    counts = torch.tensor([200, 0, 1, 64], dtype=torch.int32, device=device)
    q = normal(4, 150, d, device=device)
    k, v = (normal(4, 90, d + offset, device=device).to(dtype)[..., offset:] for _ in "kv")
    ids = torch.randint(-10, 95, (4, 210), dtype=torch.int32, device=device)
    # No list names the first row, except beyond its end.
    ids[ids == -3] = -4
    ids[torch.arange(210, device=device) >= counts[:, None]] = -3
    if dtype == torch.half:
        k[:, 0] = v[:, 0] = torch.nan
    o = attn.compile(GATHERED, **options)(q, k, v, ids, counts, 3)
    for g, count in enumerate(counts):
        keys, values = (take(x[g], ids[g, :count] + 3)[None] for x in (k, v))
        assert_attention(o[g, None], q[g, None], keys, values)


@pytest.mark.parametrize("d", [24, 64, 128, 256])
def test_gathered_rows(device, d):
    check(device, d)


@pytest.mark.parametrize(
    "schedule", ["rotate=0,stages=1", "consumers=1,block=48", "stages=0,rotate=0,block=32"]
)
def test_other_schedules(device, schedule):
    check(device, 64, schedule=schedule)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_rows_of_8_bits(device, dtype):
    check(device, dtype=dtype)


def test_rows_that_are_not_aligned(device):
    check(device, 64, offset=3)


@pytest.mark.parametrize("defines", [[], ["-DC=i8"]])
def test_the_loaders_copy_them(tmp_path, defines):
    (path := tmp_path / "gathered.attn").write_text(GATHERED)
    assert "cp.async.cg" in tool("translate", path, "--emit=ptx", *defines)


def test_indices_that_the_consumers_compute(device):
    kernel = attn.compile("""
kernel nearest[D](x: f16[M, D], codes: f16[64, D]) -> (o: f16[M, D]):
    for rows in parallel(tiles(M)):
        o[rows, :] = codes[argmax(dot(x[rows, :], codes[:, :].T), axis=1), :]
""")
    codes = normal(64, 64, device=device)
    x = codes[torch.randint(64, (200,))]
    assert torch.equal(kernel(x, codes), x)


@pytest.mark.parametrize("page", [1, 2, 4])
def test_latent_decode_on_small_pages(device, page):
    lengths = torch.tensor([301, 2], dtype=torch.int32, device=device)
    q, rows = normal(2, 16, 576, device=device), normal(2, 304, 576, device=device)
    rows[0, 301:] = rows[1, 2:] = torch.nan
    table = torch.randperm(608 // page, device=device)
    pages = rows.view(-1, page, 576)[table.argsort()]
    o = attn.load(EXAMPLES / "latent.attn")(q, pages, table.view(2, -1).int(), lengths)
    for ours, query, own, length in zip(o, q, rows, lengths, strict=True):
        inputs = query[None], own[None, :length], own[None, :length, :512]
        assert_accurate(ours[None], dense(*[x.double() for x in inputs])[0], dense(*inputs)[0])
