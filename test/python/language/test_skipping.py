"""Skipping blocks never changes a result, and does skip."""

import attn
import pytest
import torch
from harness import emulating
from support import normal

MASKED_SUM = """
kernel masked(q: f16[M, 64], k: f16[N, 64], flag: i32[P, 64, 1], table: i32[B, L], a: i64) -> (lse: f32[M]):
    flags = paged(flag, table)
    for rows in parallel(tiles(M)):
        softmax = online_softmax(rows)
        for cols in tiles(N):
            w = softmax.step(where(MASK, dot(q[rows, :], k[cols, :].T), -inf))
        lse[rows] = softmax.lse()
"""
HUGE = 6364136223846793005
# Each gives the mask from i, j and the flags as the pages list them. PyTorch's int64 wraps too.
MASKS = {
    "flags[0, cols, 0].T > 0": lambda i, j, flags: flags[j] > 0,
    "cols.T < flags[0, 3, 0] * 100": lambda i, j, flags: j < flags[3] * 100,
    f"(cols.T + rows * 1000) * {HUGE} > 0": lambda i, j, _: (j + i * 1000) * HUGE > 0,
    "cols.T + a > 0": lambda i, j, _: j + (2**63 - 100) > 0,
    "-a - cols.T < 0": lambda i, j, _: -(2**63 - 100) - j < 0,
    "(cols.T << 56) >= rows": lambda i, j, _: (j << 56) >= i,
    "u32(cols.T) - 100 < 1000": lambda i, j, _: j >= 100,
    "u32(cols.T) * 0x2000000 < 0x8000000": lambda i, j, _: j % 128 < 4,
    "abs(cols.T + a) > 0": lambda i, j, _: (j + (2**63 - 100)).abs() > 0,
    "(cols.T - 150) // -7 > rows - 20": lambda i, j, _: (j - 150) // -7 > i - 20,
    "(cols.T - rows) % -200 < -150": lambda i, j, _: (j - i) % -200 < -150,
}


@pytest.mark.parametrize("mask", MASKS)
def test_a_mask_means_what_it_says(device, mask):
    q, k = normal(70, 64) / 8, normal(300, 64)
    flag = torch.tensor([0, 1], dtype=torch.int32)[:, None, None].expand(2, 64, 1).contiguous()
    table = torch.tensor([[1, 1, 0, 0, 1]], dtype=torch.int32)
    visible = MASKS[mask](torch.arange(70)[:, None], torch.arange(300), flag[table[0]].flatten())
    expected = (q.float() @ k.float().T).masked_fill(~visible, -torch.inf).logsumexp(1)
    kernel = attn.compile(MASKED_SUM.replace("MASK", mask))
    lse = kernel(*[x.to(device) for x in (q, k, flag, table)], 2**63 - 100)
    torch.testing.assert_close(lse.cpu(), expected, atol=1e-3, rtol=0)


@pytest.mark.emulator
@pytest.mark.parametrize(
    ("mask", "skip", "blocks"),
    [
        ("cols.T <= rows", 1, 8 * 9 // 2),
        ("cols.T <= rows", 0, 8 * 8),
        ("(cols.T <= rows) & (rows - cols.T < 64)", 1, 2 * 8 - 1),
        ("cols.T // 128 == rows // 128", 1, 2 * 8),
        ("table[rows // 8, cols.start // 64]", 1, 8 * 2),
        ("table[cols.T // 8, rows.start // 64]", 1, 8 * 2),
    ],
)
def test_the_blocks_that_a_launch_visits(mask, skip, blocks):
    """A NaN in a block's values gets through its dot whatever the mask, unless it is skipped."""
    kernel = attn.compile(
        f"""
kernel visits(q: f16[N, 64], v: f16[N, 64], table: bool[64, 8]) -> (o: f32[N, 64]):
    for rows in parallel(tiles(N)):
        acc = zeros(rows, 64)
        for cols in tiles(N):
            acc += dot(f16(where({mask}, dot(q[rows, :], q[cols, :].T), 0)), v[cols, :])
        o[rows, :] = acc
""",
        schedule=f"consumers=1,block=64,skip={skip}",
    )
    # Block j marks column j.
    v = torch.zeros(512, 64, dtype=torch.half)
    v[torch.arange(8) * 64, torch.arange(8)] = torch.nan
    # Each block's last entry of the table is true for two blocks on the other side.
    table = torch.zeros(64, 8, dtype=torch.bool)
    table[7::8, 2:4] = True
    with emulating():
        assert kernel(normal(512, 64), v, table)[::64].isnan().sum() == blocks


def test_one_head_rotates(device):
    kernel = attn.compile(
        """
kernel one_head(q: f16[M, 64], k: f16[N, 64], v: f16[N, 64]) -> (o: f32[M, 64]):
    for rows in parallel(tiles(M)):
        query = q[rows, :]
        acc, softmax = zeros(rows, 64), online_softmax(rows)
        for cols in tiles(N):
            weights, acc = softmax.step(dot(query, k[cols, :].T) * 0.125, acc)
            acc += dot(f16(weights), v[cols, :])
        o[rows, :] = softmax.normalize(acc)
""",
        schedule="rotate=1",
    )
    q, k, v = (normal(900, 64, device=device) for _ in range(3))
    expected = (q.float() @ k.float().T / 8).softmax(1) @ v.float()
    torch.testing.assert_close(kernel(q, k, v), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64])
def test_one_entry_of_a_vector_decides(device, dtype):
    """Each row of the flags starts at another alignment, and has its one odd entry elsewhere."""
    kernel = attn.compile("""
kernel f[U](q: f16[M, 64], k: f16[N, 64], flags: U[B, N]) -> (lse: f32[B, M]):
    for b, rows in parallel(B, tiles(M)):
        softmax = online_softmax(rows)
        for cols in tiles(N):
            own = flags[b, cols].T
            _ = softmax.step(where(own if U == bool else own > 1 << 40, dot(q[rows, :], k[cols, :].T), -inf))
        lse[b, rows] = softmax.lse()
""")
    odd = torch.tensor([0, 3, 127, 128, 130, 200, 255, 296, 300])[:, None] == torch.arange(301)
    visible, q, k = torch.cat([odd, ~odd]), normal(5, 64) / 8, normal(301, 64)
    flags = visible if dtype == torch.bool else visible + (1 << 40)
    expected = (q.float() @ k.float().T).masked_fill(~visible[:, None], -torch.inf).logsumexp(2)
    lse = kernel(*[x.to(device) for x in (q, k, flags)])
    torch.testing.assert_close(lse.cpu(), expected, atol=1e-4, rtol=0)
