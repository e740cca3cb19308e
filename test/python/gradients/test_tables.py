"""Gradients of tables, for each kind of index."""

import functools
import math
import re

import attn
import pytest
import torch
from support import EXAMPLES, assert_accurate, assert_gradients, normal, tool

N, D = 150, 32
SOURCE = """
kernel f[T = f16, D = 32](
    q: T[H, N, D], k: T[H, N, D], v: T[H, N, D], t: f32[{shape}], ids: i32[N],
) -> (o: T[H, N, D]):
    for h, rows in parallel(H, tiles(N)):
        acc, softmax = zeros(rows, D), online_softmax(rows)
        for cols in tiles(N):
            s = dot(q[h, rows, :], k[h, cols, :].T) * 0.2 + t[{index}]
            weights, acc = softmax.step(where(cols.T <= rows + 20, s, -inf), acc)
            acc += dot(T(weights), v[h, cols, :])
        o[h, rows, :] = T(softmax.normalize(acc))
"""
# The table's shape, and its indices. `i` is the row, `j` the column, and `a` and `b` their ids.
TABLES = {
    "distance": ((2, 2 * N), "h, i - j + N"),
    "distance beyond the table": ((2, 70), "h, i - j"),
    "sum": ((2 * N,), "i + j"),
    "clipped distance": ((2, 17), "h, minimum(maximum(j - i, -8), 8) + 8"),
    "heads last": ((12, 2), "minimum(abs(i - j) // 4, 11), h"),
    "two indices by distance": ((5, 7), "(i - j) % 5, (i - j) // 30 + 1"),
    "column": ((2, 11), "h, j % 11"),
    "data": ((2, 40), "h, abs(a - b)"),
    "data far apart": ((4000,), "a * 100 + b"),
    "two indices by data": ((40, 40), "a, b"),
    "each row's own by distance": ((2, N, 9), "h, i, minimum(abs(i - j), 8)"),
    "each row's own by column": ((2, N, 15), "h, i, j // 10"),
    "each column's own": ((2, N, 9), "h, j, minimum(abs(i - j), 8)"),
}


def write(name):
    shape, index = TABLES[name]
    names = {"i": "rows", "j": "cols.T", "a": "ids[rows]", "b": "ids[cols].T"}
    index = re.sub(r"\b[ijab]\b", lambda found: names[found[0]], index)
    return SOURCE.format(shape=", ".join(f"S{axis}" for axis in range(len(shape))), index=index)


def formula(name, ids, q, k, v, t):
    j = torch.arange(N, device=q.device)
    names = {"h": j[:2, None, None], "i": j[:, None], "j": j, "a": ids[:, None], "b": ids, "N": N}
    names |= {"minimum": torch.clamp_max, "maximum": torch.clamp_min}
    indices = torch.broadcast_tensors(*eval(f"({TABLES[name][1]},)", names))
    inside = torch.stack([(x >= 0) & (x < n) for x, n in zip(indices, t.shape, strict=True)]).all(0)
    s = q @ k.mT * 0.2 + (t[tuple(x * inside for x in indices)] * inside).to(q.dtype)
    return s.masked_fill(j > j[:, None] + 20, -math.inf).softmax(-1) @ v


def check(device, name, learns_qkv=True, **options):
    ids = torch.randint(40, (N,), device=device)
    qkv = [normal(2, N, D, device=device) for _ in range(3)]
    table = normal(*TABLES[name][0], dtype=torch.float, device=device)
    kernel = attn.compile(write(name), **options)
    if learns_qkv:
        ours, dense = lambda *x: kernel(*x, ids.int()), functools.partial(formula, name, ids)
        assert_gradients(ours, dense, *qkv, table)
        return
    assert_gradients(
        lambda t: kernel(*qkv, t, ids.int()),
        lambda t: formula(name, ids, *[x.double() if t.itemsize == 8 else x for x in qkv], t),
        table,
    )


@pytest.mark.parametrize("name", TABLES)
def test_with_the_other_gradients(device, name):
    check(device, name)


@pytest.mark.parametrize("name", ["distance", "sum", "clipped distance", "column", "data"])
@pytest.mark.parametrize("block", [16, 96])
def test_alone(device, name, block):
    check(device, name, learns_qkv=False, schedule=f"backward.block={block}")


@pytest.mark.parametrize(("name", "most"), [("distance", 30), ("clipped distance", 60)])
def test_diagonals_are_summed_first(tmp_path, name, most):
    (path := tmp_path / "f.attn").write_text(write(name))
    assert 0 < tool("translate", path, "--grad=t", "--emit=ptx").count("red.relaxed") <= most


SHARING = """
kernel f[T = f16, D = 32](q: T[B, H, N, D], k: T[B, G, N, D], v: T[B, G, N, D], t: {table}) -> (o: T[B, H, N, D]):
    for b, h, rows in parallel(B, H, tiles(N)):
        acc, softmax = zeros(rows, D), online_softmax(rows)
        for cols in tiles(N):
            s = dot(q[b, h, rows, :], k[b, h // (H // G), cols, :].T) * 0.2
            weights, acc = softmax.step(where(cols.T <= rows, {scores}, -inf), acc)
            acc += dot(T(weights), v[b, h // (H // G), cols, :])
        o[b, h, rows, :] = T(softmax.normalize(acc))
"""
# The table's type, the scores, and those in PyTorch.
LEARNED = {
    "gates": (
        "f32[B, H, N]",
        "s + t[b, h, rows] - t[b, h, cols].T",
        lambda s, t: s + t[..., None] - t[..., None, :],
    ),
    "a factor for each head": ("f32[H]", "s * t[h]", lambda s, t: s * t[:, None, None]),
    "a factor for each row": ("f32[B, H, N]", "s * t[b, h, rows]", lambda s, t: s * t[..., None]),
    "a factor for each sequence": (
        "f32[B]",
        "s * t[b]",
        lambda s, t: s * t[:, None, None, None],
    ),
    "a bias for each head": ("T[H, N, N]", "s + t[h, rows, cols]", torch.add),
    "a bias for all": ("T[N, N]", "s + t[rows, cols]", torch.add),
    "a bias of its own": ("T[B, H, N, N]", "s + t[b, h, rows, cols]", torch.add),
}


def check_learned(device, name, b=2, n=N, d=D, **options):
    table, scores, edit = LEARNED[name]
    sizes = {"B": b, "H": 2, "N": n}
    shape = [sizes[size] for size in table.split("[")[1] if size in sizes]
    t = normal(*shape, dtype=torch.float if "f32" in table else torch.half, device=device)
    q, k, v = (normal(b, heads, n, d, device=device) for heads in (2, 1, 1))
    hidden = torch.ones(n, n, dtype=torch.bool, device=device).triu(1)

    def dense(q, k, v, t):
        return edit(q @ k.mT * 0.2, t).to(q.dtype).masked_fill(hidden, -math.inf).softmax(-1) @ v

    kernel = attn.compile(SHARING.format(table=table, scores=scores), **options)
    assert_gradients(kernel, dense, q, k, v, t)


@pytest.mark.parametrize("name", LEARNED)
def test_learned_factors_and_biases(device, name):
    check_learned(device, name)


@pytest.mark.parametrize("name", ["gates", "a factor for each head", "a bias for each head"])
@pytest.mark.parametrize("options", [{"d": 128}, {"deterministic": True}], ids=str)
def test_other_ways_to_share_the_dots(device, name, options):
    check_learned(device, name, n=136, **options)


def test_a_batch_that_is_summed_in_parts(device):
    check_learned(device, "a bias for each head", b=19, n=40)


@pytest.mark.parametrize("name", [*LEARNED][:6])
def test_they_keep_the_loop_of_five_dots(tmp_path, name):
    table, scores, _ = LEARNED[name]
    (path := tmp_path / "f.attn").write_text(SHARING.format(table=table, scores=scores))
    assert "one loop computes several sums" in tool("translate", path, "--grad", "--explain")


@pytest.mark.parametrize(
    "index", ["clamp(cols.T - rows, -8, 8) + 8", "(rows + cols.T * 3) % 20 - 1"]
)
def test_a_gather_from_a_computed_tile(device, tmp_path, index):
    """As in Shaw's relative positions. An index outside the tile gives 0."""
    choices = "dot(q[b, h, rows, :], t[:, :].T)"
    source = SHARING.format(
        table="T[17, D]", scores=f"s + gather({choices}, {index}, axis=1) * 0.2"
    )
    j = torch.arange(N, device=device)
    chosen = eval(index, {"rows": j[:, None], "cols": j[:, None], "clamp": torch.clamp})

    def dense(q, k, v, t):
        extra = (q @ t.mT).gather(-1, chosen.clamp(0, 16).expand(1, 2, N, N))
        s = (q @ k.mT + extra * ((chosen >= 0) & (chosen < 17))) * 0.2
        return s.masked_fill(j > j[:, None], -math.inf).softmax(-1) @ v

    qkv = [normal(1, heads, N, D, device=device) for heads in (2, 1, 1)]
    assert_gradients(attn.compile(source), dense, *qkv, normal(17, D, device=device))
    (path := tmp_path / "f.attn").write_text(source)
    assert "attn.put" in tool("translate", path, "--grad")


# With 1 MiB, the tiles of all tokens fit, of one token at a time, and of none.
@pytest.mark.parametrize(("heads", "count"), [(64, 100), (70, 3800), (70, 7500)])
def test_wide_gathered_rows(device, monkeypatch, heads, count):
    monkeypatch.setenv("ATTN_WORKSPACE_MIB", "1")
    q = normal(2, heads, 320, device=device) / 4
    cache = normal(90, 320, device=device)
    chosen = torch.randint(-1, 90, (2, count), dtype=torch.int32, device=device)
    chosen[0, 64:192] = -1

    def dense(q, cache):
        keys = cache[chosen]
        s = (q @ keys.mT * 320**-0.5).masked_fill(chosen[:, None] < 0, -math.inf)
        return s.softmax(-1) @ keys[..., :256]

    kernel = attn.load(EXAMPLES / "sparse_rows.attn", E=256)
    assert_gradients(lambda q, cache: kernel(q, cache, chosen), dense, q, cache)


GRID = """
kernel f[T = bf16, D = 32{parameters}](
    q: T[H, N, D], k: T[G, N, D], v: T[G, N, D], down: T[H, N, Y], across: T[N, H, X], ids: i32[H, N],
) -> (o: T[H, N, D]):
    for h, rows in parallel(H, tiles(N)):
        g, acc, softmax = h // (H // G), zeros(rows, D), online_softmax(rows)
        for cols in tiles(N):
            s = dot(q[h, rows, :], k[g, cols, :].T) * 0.2
            s += down[h, rows, cols.T // X] + across[rows, h, ids[h, cols].T]
            weights, acc = softmax.step(where(cols.T <= rows + 20, s, -inf), acc)
            acc += dot(T(weights), v[g, cols, :])
        o[h, rows, :] = T(softmax.normalize(acc))
"""


def grid_formula(ids, q, k, v, down, across):
    j, count = torch.arange(N, device=q.device), across.shape[-1]
    k, v = (x.repeat_interleave(len(q) // len(k), 0) for x in (k, v))
    padded = torch.nn.functional.pad(across.transpose(0, 1), (1, 1))
    s = q @ k.mT * 0.2 + down[:, :, j // count]
    s = s + padded.gather(2, ids[:, None].expand(-1, N, -1) + 1)
    return s.masked_fill(j > j[:, None] + 20, -math.inf).softmax(-1) @ v


def check_grid(device, count, groups=2, parameters="", edit=None, **options):
    ids = torch.randint(-1, count + 1, (2, N), device=device)
    shapes = [(2, N, D), (groups, N, D), (groups, N, D), (2, N, -(-N // count)), (N, 2, count)]
    tensors = [normal(*shape, dtype=torch.bfloat16, device=device) for shape in shapes]
    if edit:
        edit(*tensors[3:])
    kernel = attn.compile(GRID.format(parameters=parameters), **options)
    formula = functools.partial(grid_formula, ids)
    o = kernel(*tensors, ids.int())
    assert_accurate(o, formula(*[x.double() for x in tensors]), formula(*tensors))
    assert torch.equal(o, kernel(*[x.clone().requires_grad_() for x in tensors], ids.int()))
    assert_gradients(lambda *x: kernel(*x, ids.int()), formula, *tensors)


# A dot takes 64 entries, and each table in turn has more.
@pytest.mark.parametrize("count", [2, 13, 64, 65])
def test_tables_whose_entry_the_column_picks(device, count):
    check_grid(device, count)


def test_such_a_table_of_fixed_size_with_grouped_heads(device):
    check_grid(device, 75, groups=1, parameters=", X = 75, Y = 2")


def test_such_a_table_with_bits_that_repeat(device):
    check_grid(device, 13, deterministic=True)


@pytest.mark.parametrize("fill", [-math.inf, -1e30])
def test_such_a_table_as_a_mask(device, fill):
    check_grid(device, 13, edit=lambda down, _: down[1, 40:, 1].fill_(fill))


def test_a_nan_in_such_a_table_stays_where_it_is_hidden(device):
    tensors = [normal(2, N, D, dtype=torch.bfloat16, device=device) for _ in range(3)]
    tensors += [normal(*s, dtype=torch.bfloat16, device=device) for s in [(2, N, 12), (N, 2, 13)]]
    tensors[3][0, 5, 11] = math.nan
    ids = torch.zeros(2, N, dtype=torch.int32, device=device)
    assert attn.compile(GRID.format(parameters=""))(*tensors, ids).isfinite().all()


def test_such_tables_are_read_and_summed_by_dots(tmp_path):
    source = GRID.format(parameters="").replace("ids[h, cols].T", "cols.T % X")
    (tmp_path / "f.attn").write_text(source)
    text = tool("translate", tmp_path / "f.attn", "--grad", "-DD=64", "--explain")
    own = text.split("kernel f_d_k_d_v\n")[1].split("\nkernel ")[0]
    assert "a partner that takes some dots" in own
    assert "spills: 0 bytes" in own
    assert "bound by: tensor cores" in own


def test_wide_gathered_rows_compute_their_scores_once():
    said = tool("translate", EXAMPLES / "sparse_rows.attn", "--grad", "--explain")
    kept = said.split("kernel sparse_rows_kept\n")[1].split("\nkernel ")[0]
    assert "sparse_rows_kept stores d_q, for each piece" in said and "a dot of 64 x 576" not in kept
