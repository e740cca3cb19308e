"""Split loops, paged caches and attn.decode."""

import math

import attn
import pytest
import torch
from attn._core import native
from harness import describe, emulating, on_blocks
from support import EXAMPLES, assert_accurate, assert_attention, distances, normal, scores_of, weigh

BF16 = torch.bfloat16


def integers(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def make_cache(device, lengths, capacity, groups=2, d=64, dtype=BF16):
    """Keys and values with NaN in the rows that are not used."""
    k, v = (normal(len(lengths), groups, capacity, d, dtype=dtype, device=device) for _ in range(2))
    for b, length in enumerate(lengths):
        k[b, :, max(length, 0) :] = v[b, :, max(length, 0) :] = math.nan
    return k, v, integers(lengths, device)


def paginate(cache, size, order):
    pages = cache.unflatten(2, (-1, size)).transpose(1, 2).flatten(0, 1)
    # Stored with the tokens before the heads, so that the pages are a strided view.
    return pages[order.argsort()].transpose(1, 2).contiguous().transpose(1, 2)


def check_each(result, q, k, v, lengths, visible=lambda distance: distance >= 0):
    for b, length in enumerate(lengths):
        own = q[b], k[b, :, : max(length, 0)], v[b, :, : max(length, 0)]
        assert_attention((result[0][b], result[1][b]), *own, visible=visible(distances(*own[:2])))


@pytest.mark.parametrize(
    ("heads", "queries", "d"),
    [(2, 1, 64), (8, 1, 128), (6, 5, 80), (16, 16, 128), (24, 16, 64), (8, 2, 256), (4, 70, 64)],
)
def test_uneven_lengths(device, heads, queries, d):
    lengths = [1500, 0, 3, 129, 700]
    k, v, given = make_cache(device, lengths, 1536, d=d)
    q = normal(5, queries, heads, d, dtype=BF16, device=device).transpose(1, 2)
    check_each(attn.decode(q, k, v, lengths=given, return_lse=True), q, k, v, lengths)


@pytest.mark.parametrize("rows", [1, 2, 3, 5, 9, 10, 18])
def test_idle_lanes_merge_parts_on_two_levels(device, rows):
    """Each block is a part. With up to 4 rows in a slot, a level takes 48 parts or more."""
    lengths = [128 * (24 * max(8 // rows, 2) + 2) + 5, 128 * 3]
    k, v, given = make_cache(device, lengths, lengths[0], groups=1, d=16)
    q = 3 * normal(2, rows, 1, 16, dtype=BF16, device=device)
    result = attn.decode(q, k, v, lengths=given, split_size=128, return_lse=True)
    check_each(result, q, k, v, lengths)


def test_two_thread_blocks_on_each_sm(device):
    lengths = [20000 if device == "cuda" else 900, 70]
    k, v, given = make_cache(device, lengths, lengths[0], dtype=torch.half)
    q = normal(2, 2, 4, 64, device=device)
    o = attn.load(EXAMPLES / "decode.attn", schedule="consumers=1,residents=2")(q, k, v, given)
    for b, length in enumerate(lengths):
        assert_attention(o[b], q[b], k[b, :, :length], v[b, :, :length])


@pytest.mark.emulator
def test_shares_end_with_tiles_of_one_length():
    """19 tiles of 5 blocks: shares of 25 need no join, so the bits are those of one thread block."""
    q, k, v = normal(19, 1, 1, 64), normal(19, 1, 320, 64), normal(19, 1, 320, 64)
    results = []
    for blocks in (1, 4):
        with emulating(), on_blocks(blocks):
            results.append(attn.decode(q, k, v, return_lse=True))
    assert_attention(results[1], q, k, v)
    torch.testing.assert_close(*results, atol=0, rtol=0)


@pytest.mark.parametrize("blocks", [1, 3, 40])
def test_any_number_of_thread_blocks(device, blocks):
    q, k, v = (
        normal(1, 4, 1, 64, device=device) * 3,
        *[normal(1, 1, 11000, 64, device=device) for _ in range(2)],
    )
    with on_blocks(blocks):
        result = attn.decode(q, k, v, return_lse=True)
    assert_attention(result, q, k, v)


def test_unused_rows_never_change_bits(device):
    k, v, lengths = make_cache(device, [1, 3], 3, groups=1)
    q = normal(2, 1, 1, 64, dtype=BF16, device=device)
    o = attn.decode(q, k, v, lengths=lengths)
    assert torch.equal(o, attn.decode(q, k.nan_to_num(), v.nan_to_num(), lengths=lengths))
    assert torch.equal(o[0], v[0, :, :1])


def test_lengths_out_of_range_are_clamped(device):
    q, k, v = (normal(2, 1, n, 64, device=device) for n in (1, 300, 300))
    check_each(
        attn.decode(q, k, v, lengths=integers([-(2**31), 2**31 - 1], device), return_lse=True),
        q,
        k,
        v,
        [0, 300],
    )


def test_empty_calls(device):
    q, k = normal(2, 2, 1, 64, device=device), normal(2, 1, 0, 64, device=device)
    o, lse = attn.decode(q, k, k, return_lse=True)
    assert not o.any() and (lse == -math.inf).all()
    assert attn.decode(q[:0], k[:0], k[:0]).shape == (0, 2, 1, 64)
    assert attn.decode(q[:, :, :0], k, k).shape == (2, 2, 0, 64)


def test_one_visible_key_in_four_parts(device):
    kernel = attn.compile("""
kernel first[T](q: T[M, 64], k: T[N, 64], v: T[N, 64], seen: i32) -> (o: T[M, 64], lse: f32[M]):
    for rows in parallel(tiles(M, size=64)):
        acc, softmax = zeros(rows, 64), online_softmax(rows)
        for cols in split(tiles(N, size=128), size=128):
            weights, acc = softmax.step(where(cols.T < seen, dot(q[rows, :], k[cols, :].T), -inf), acc)
            acc += dot(T(weights), v[cols, :])
        o[rows, :], lse[rows] = T(softmax.normalize(acc)), softmax.lse()
""")
    q, k, v = (normal(n, 64, dtype=BF16, device=device) for n in (1, 512, 512))
    assert torch.equal(kernel(q, k, v, 1)[0], v[:1])
    o, lse = kernel(q, k, v, 0)
    assert not o.any() and lse.item() == -math.inf


def test_a_fixed_split_size_frees_a_sequence_from_its_batch(device):
    lengths = [2500, 900, 40]
    k, v, given = make_cache(device, lengths, 2560)
    q = normal(3, 4, 2, 64, dtype=BF16, device=device)
    result = attn.decode(q, k, v, lengths=given, split_size=128, return_lse=True)
    check_each(result, q, k, v, lengths)
    for b in range(3):
        alone = attn.decode(
            q[b : b + 1], k[b : b + 1], v[b : b + 1], lengths=given[b : b + 1], split_size=128
        )
        assert torch.equal(alone[0], result[0][b])


@pytest.mark.parametrize(("page", "queries"), [(16, 1), (48, 3), (256, 1), (16, 150), (20, 1)])
def test_pages_give_the_same_bits(device, page, queries):
    lengths = [page * 30 - 7, 5, page * 2]
    k, v, given = make_cache(device, lengths, page * 30)
    q = normal(3, 4, queries, 64, dtype=BF16, device=device)
    order = torch.randperm(90, device=device)
    table = order.view(3, 30).int()
    table[1, 1:] = -1
    result = attn.decode(
        q,
        paginate(k, page, order),
        paginate(v, page, order),
        lengths=given,
        page_table=table,
        return_lse=True,
    )
    check_each(result, q, k, v, lengths)
    if page % 8 == 0:
        assert torch.equal(result[0], attn.decode(q, k, v, lengths=given))


@pytest.mark.filterwarnings("ignore:.*is outside")
def test_a_page_out_of_range_reads_zeros(device):
    q, k, v = (normal(n, 1, rows, 64, device=device) for n, rows in ((1, 1), (2, 16), (2, 16)))
    o = attn.decode(q, k, v, page_table=integers([[1, 2, -1, 2**31 - 1]], device))
    assert_attention(o, q, *[torch.cat([x[1:], *[0 * x[1:]] * 3], 2) for x in (k, v)])


@pytest.mark.parametrize("is_paged", [False, True])
@pytest.mark.parametrize("queries", [3, 40])
def test_all_options_and_stale_rows_before_a_window(device, queries, is_paged):
    k, v, lengths = make_cache(device, [1001], 1024, dtype=torch.half)
    q = normal(1, 4, queries, 64, device=device) * 3
    slopes, sinks = (
        torch.rand(4, device=device) / 99,
        torch.tensor([-math.inf, 0, 2, 30], device=device),
    )
    used = k[:, :, :1001].clone(), v[:, :, :1001].clone()
    distance = distances(q, used[0])
    k[:, :, : 1001 - queries - 600] = v[:, :, : 1001 - queries - 600] = math.nan

    def formula(q, k, v):
        scores = (scores_of(q, k) / 5).tanh() * 5 - (slopes[:, None, None] * distance.abs()).to(
            q.dtype
        )
        scores = scores.masked_fill((distance > 600) | (distance < 0), -math.inf)
        scores = torch.cat([scores, sinks[:, None, None].expand(1, 4, queries, 1).to(q.dtype)], -1)
        return weigh(scores.softmax(-1)[..., :-1], v), scores.logsumexp(-1)

    order = torch.randperm(32, device=device)
    caches = [paginate(x, 32, order) if is_paged else x for x in (k, v)]
    o, lse = attn.decode(
        q,
        *caches,
        lengths=lengths,
        page_table=order.int()[None] if is_paged else None,
        window=(600, None),
        softcap=5,
        alibi=slopes,
        sinks=sinks,
        return_lse=True,
    )
    exact, exact_lse = formula(*[x.double() for x in (q, *used)])
    assert_accurate(o, exact, formula(q, *used)[0])
    torch.testing.assert_close(lse.double(), exact_lse, atol=1e-3, rtol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "cache", "queries"),
    [
        (torch.half, torch.float8_e4m3fn, 1),
        (BF16, torch.float8_e5m2, 4),
        (BF16, torch.float8_e4m3fn, 130),
    ],
)
def test_fp8_cache(device, dtype, cache, queries):
    q, k, v = (
        normal(2, 4, queries, 128, dtype=dtype, device=device),
        *[normal(2, 2, 900, 128, device=device) for _ in range(2)],
    )
    k, v = k.to(cache), v.to(cache)
    per_head = torch.tensor([0.5, 2], device=device)
    result = attn.decode(
        q,
        k,
        v,
        lengths=integers([900, 333], device),
        k_scale=per_head,
        v_scale=0.25,
        return_lse=True,
    )
    check_each(
        result, q, k.to(dtype) * per_head.to(dtype)[:, None, None], v.to(dtype) / 4, [900, 333]
    )


def test_f32(device):
    k, v, lengths = make_cache(device, [500, 77], 512, dtype=torch.float32)
    q = normal(2, 4, 2, 64, dtype=torch.float32, device=device)
    check_each(attn.decode(q, k, v, lengths=lengths, return_lse=True), q, k, v, [500, 77])


@pytest.mark.parametrize("heads", [16, 128])
def test_latent_attention(device, heads):
    k, _, lengths = make_cache(device, [700, 65], 704, groups=1, d=576)
    q = normal(2, heads, 1, 576, dtype=BF16, device=device)
    order = torch.randperm(22, device=device)
    pages = paginate(k, 64, order)
    result = attn.decode(
        q,
        pages,
        pages[..., :512],
        lengths=lengths,
        page_table=order.view(2, 11).int(),
        return_lse=True,
    )
    check_each(result, q, k, k[..., :512], [700, 65])


# An unsplit loop would give the same results.
must_split = pytest.mark.filterwarnings("error:.*runs unsplit")

WIDE_VALUES = """
kernel wide(
    q: f16[M, 64], k: f16[N, 64], v: f16[N, 512],
) -> (o: f16[M, 512], lse: f32[M], peak: f32[M]):
    for rows in parallel(tiles(M, size=64)):
        acc, softmax, top = zeros(rows, 512), online_softmax(rows), full(rows, 1, -inf)
        for cols in {}:
            scores = where(cols.T < 9 * rows, 30 * tanh(dot(q[rows, :], k[cols, :].T) / 240), -inf)
            top = maximum(top, max(scores, axis=1))
            acc = attend(softmax, acc, scores, v[cols, :])
        o[rows, :], lse[rows], peak[rows] = f16(softmax.normalize(acc)), softmax.lse(), top
"""


@pytest.mark.hopper
@pytest.mark.parametrize("loop", ["tiles(N)", "split(tiles(N))"])
@must_split
def test_one_consumer_hands_its_softmax_to_the_other(device, loop):
    source = "from common import attend" + WIDE_VALUES.format(loop)
    q, k, v = (normal(n, d, device=device) for n, d in ((100, 64), (777, 64), (777, 512)))
    alone, both = (
        attn.compile(source, schedule=f"block=64,stages=2,ping_pong={x}") for x in (0, 1)
    )
    assert "in the first consumer alone" in alone.explain(q, k, v)
    assert "all of it in each consumer" in both.explain(q, k, v)
    results = alone(q, k, v)
    assert all(map(torch.equal, results, both(q, k, v)))
    scores = 30 * (q.double() @ k.double().T / 240).tanh()
    rows, cols = (torch.arange(n, device=device) for n in scores.shape)
    scores = scores.masked_fill(cols >= 9 * rows[:, None], -math.inf)
    exact = scores.softmax(1).nan_to_num() @ v.double(), scores.logsumexp(1), scores.amax(1)
    for result, expected in zip(results, exact, strict=True):
        torch.testing.assert_close(result.double(), expected, atol=4e-3, rtol=4e-3)


@pytest.mark.parametrize("rows", [64, 130, 200, 64 * 8])
@pytest.mark.parametrize("lengths", [[640], [1500, 0, 70], [3] * 9])
@must_split
def test_tiles_that_read_the_same_blocks(device, rows, lengths):
    """They lie in layers, unless those would leave too many SMs idle."""
    kernel = attn.compile("""
kernel sums(x: f16[B, M, 64], y: f16[B, N, 64], lengths: i32[B]) -> (z: f32[B, M]):
    for b, rows in parallel(B, tiles(M, size=64)):
        total = zeros(rows, 1)
        for cols in split(tiles(minimum(lengths[b], N), size=64)):
            total += sum(dot(x[b, rows, :], y[b, cols, :].T), axis=1)
        z[b, rows] = total
""")
    x, y = (torch.randint(-3, 4, (len(lengths), n, 64), device=device) for n in (rows, 1500))
    exact = [(x[b] * y[b, :n].sum(0)).sum(1) for b, n in enumerate(lengths)]
    result = kernel(x.half(), y.half(), integers(lengths, device))
    assert torch.equal(result, torch.stack(exact).float())


LAYERS = """
kernel counts(x: f32[B, 8, N], lengths: i32[B], widths: i32[B]) -> (y: f32[B, L, 8]):
    for b, layer in parallel(B, L):
        total = zeros(8, 1)
        for cols in split(tiles(minimum(lengths[b], N), size=16)):
            total += sum(x[b, :, cols], axis=1)
        if layer < widths[b]:
            y[b, layer, :] = total
"""


def check_layers(lengths, widths, layers):
    batch, longest, device = len(lengths), int(lengths.max()), lengths.device
    x = torch.randint(-9, 9, (batch, 8, longest), device=device).float()
    y = attn.compile(LAYERS)(x, lengths, widths, y=x.new_zeros(batch, layers, 8))
    sums = (x * (torch.arange(longest, device=device) < lengths[:, None, None])).sum(2)
    is_wanted = torch.arange(layers, device=device) < widths[:, None]
    assert torch.equal(y, sums[:, None] * is_wanted[..., None])


@must_split
def test_uneven_tiles_count_their_fixed_costs(device):
    """Shares and layers then begin and end among the units that nobody runs, too."""
    for draw in range(200 if device == "cuda" else 12):
        batch = 500 + draw if device == "cuda" else 9 + draw
        widths = torch.randint(1, 4, (batch,), device=device).int()
        widths[1::5] = 0
        check_layers(torch.randint(257, (batch,), device=device).int(), widths, 1 + draw % 3)


@must_split
def test_no_share_lies_within_a_lead(device):
    """A layer has 381 units and a share 20, so its last share would be one unit of a lead."""
    lengths = 16 * integers([6, 8, 56, 56, 56, 56, 56, 55], device)
    with on_blocks(60):
        check_layers(lengths, integers([3, 1, 3, 3, 3, 3, 3, 3], device), 3)


def test_sums_and_extremes_are_split_too(device):
    kernel = attn.compile("""
kernel moments(x: f32[M, N]) -> (sums: f32[M], peaks: f32[M], lows: f32[M]):
    for rows in parallel(tiles(M)):
        total, peak, low = full(rows, 1, 100), full(rows, 1, -inf), full(rows, 1, -2)
        for cols in split(tiles(N, size=32)):
            total -= sum(x[rows, cols], axis=1)
            peak = maximum(max(x[rows, cols], axis=1), peak)
            low = minimum(low, min(x[rows, cols], axis=1))
        sums[rows], peaks[rows], lows[rows] = total, peak, low
""")
    x = torch.randn(70, 500, device=device)
    torch.testing.assert_close(
        kernel(x), (100 - x.sum(1), x.amax(1), x.amin(1).clamp_max(-2)), atol=1e-4, rtol=1e-5
    )
    assert describe(kernel, {}, native.Stage.LLVM)["temporaries"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"lengths": torch.ones(2, dtype=torch.int16)},
            "'lengths' holds torch.int16, but must hold int32 or int64",
        ),
        ({"lengths": torch.ones(3, dtype=torch.int32)}, "'lengths' has the shape"),
        ({"split_size": 0}, "'split_size' takes whole numbers of 1 or more"),
        ({"k_scale": 2.0}, "'k_scale' is for an FP8 tensor"),
        ({"alibi": torch.ones(3)}, "one value for each head"),
    ],
)
def test_bad_arguments(options, message):
    q, k = normal(2, 4, 1, 64), normal(2, 2, 9, 64)
    with pytest.raises(attn.Error, match=message):
        attn.decode(q, k, k, **options)


@pytest.mark.gpu
def test_a_graph_replays_with_new_lengths():
    q, k, v = (
        normal(2, heads, n, 128, dtype=BF16, device="cuda")
        for heads, n in ((8, 1), (2, 32768), (2, 32768))
    )
    lengths = integers([1, 1], "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        o = attn.decode(q, k, v, lengths=lengths)
    lengths.copy_(integers([32768, 0], "cuda"))
    q.normal_()
    graph.replay()
    assert torch.equal(o, attn.decode(q, k, v, lengths=lengths)) and not o[1].any()
    assert_attention(o[0], q[0], k[0], v[0])


@pytest.mark.gpu
def test_parts_merge_in_one_order():
    q, k, v = (
        normal(1, heads, n, 128, device="cuda") for heads, n in ((16, 1), (1, 200000), (1, 200000))
    )
    streams = [torch.cuda.Stream() for _ in range(2)]
    first = attn.decode(q, k, v)
    assert_attention(first, q, k, v)
    torch.cuda.synchronize()
    results = []
    for stream in streams * 100:
        with torch.cuda.stream(stream):
            results.append(attn.decode(q, k, v))
    torch.cuda.synchronize()
    assert all(torch.equal(each, first) for each in results)
