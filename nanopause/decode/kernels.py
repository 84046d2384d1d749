# mypy: disable-error-code="no-untyped-def"
"""The Triton kernels of a decode step. A step has so few rows that its time is the reading of weights and cache,
plus a few microseconds a launch. So each kernel reads those once for both streams, and does all that lies around them.

fused.py puts them together into a block.
"""

import triton
import triton.language as tl
from triton import Config


@triton.jit
def product(
    x, gain, weight, second, columns, width, rows, eps,
    K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Some columns of norm(x) @ weight.T. Without `gain` there is no norm. With `second` it is a SwiGLU of the two."""
    m = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)
    result = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    other = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    squares = tl.zeros((BLOCK_M,), tl.float32)
    for start in range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        a = tl.load(x + m[:, None] * K + k, (m[:, None] < rows) & (k < K), 0.0)
        if gain is not None:  # a norm scales whole rows, so its division can wait until after the product
            wide = a.to(tl.float32)
            squares += tl.sum(wide * wide, 1)
            a = (wide * tl.load(gain + k, k < K, 0.0).to(tl.float32)).to(a.dtype)
        at, inside = columns * K + k[:, None], (columns < width) & (k[:, None] < K)
        result = tl.dot(a, tl.load(weight + at, inside, 0.0), result, input_precision="ieee")
        if second is not None:
            other = tl.dot(a, tl.load(second + at, inside, 0.0), other, input_precision="ieee")
    if gain is not None:
        scale = tl.rsqrt(squares / K + eps)[:, None]
        result, other = result * scale, other * scale
    if second is not None:
        result = result * tl.sigmoid(result) * other
    return result


def tuned(kernel):
    """Choose the tiles by timing them, once a shape and machine. The interpreter has no clock, and takes the first."""
    tiles = [(16, 128, 5), (16, 512, 3), (32, 256, 4), (64, 128, 4), (32, 64, 4)]  # any too large for a GPU are skipped
    tiles = tiles[:1] if triton.knobs.runtime.interpret else tiles
    configs = [Config(dict(BLOCK_N=n, BLOCK_K=k), num_stages=stages) for n, k, stages in tiles]

    def for_dtype(configs, arguments, **_):  # fp32 is for checks, and not worth compiling four times
        return configs if arguments["x"].element_size() == 2 else [Config(dict(BLOCK_N=16, BLOCK_K=64), num_stages=2)]

    pruning = dict(early_config_prune=for_dtype)
    return triton.autotune(configs, ["width", "K", "BLOCK_M"], pruning, cache_results=True)(triton.jit(kernel))


@tuned
def linear_kernel(
    x, gain, weight, second, residual, out, rows, width, eps,
    K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """`product`, plus a residual if there is one."""
    m = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    result = product(x, gain, weight, second, n, width, rows, eps, K, BLOCK_M, BLOCK_N, BLOCK_K)
    inside = (m < rows) & (n < width)
    if residual is not None:
        result += tl.load(residual + m * width + n, inside, 0.0).to(tl.float32)
    tl.store(out + m * width + n, result, inside)


@tuned
def qkv_kernel(
    x, gain, q_weight, k_weight, v_weight, q, k, v, rows, width, kv_width, eps,
    K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """The norm and three products in one launch. The first programs take q's columns, the next k's, the last v's."""
    tile, weight, out = tl.program_id(0), q_weight, q
    q_tiles, kv_tiles = tl.cdiv(width, BLOCK_N), tl.cdiv(kv_width, BLOCK_N)
    if tile >= q_tiles + kv_tiles:
        tile, weight, out, width = tile - q_tiles - kv_tiles, v_weight, v, kv_width
    elif tile >= q_tiles:
        tile, weight, out, width = tile - q_tiles, k_weight, k, kv_width
    m = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    n = tile * BLOCK_N + tl.arange(0, BLOCK_N)
    result = product(x, gain, weight, None, n, width, rows, eps, K, BLOCK_M, BLOCK_N, BLOCK_K)
    tl.store(out + m * width + n, result, (m < rows) & (n < width))


@triton.jit
def norm_and_rotate(heads, inside, gain, rope, eps, HEAD: tl.constexpr, ROTARY: tl.constexpr, BLOCK_D: tl.constexpr):
    """QK-norm and rotary for a column of pointers to heads. `rope` is ROTARY / 2 cosines, then as many sines."""
    d = tl.arange(0, BLOCK_D)
    turns = d < ROTARY
    partner = tl.where(d < ROTARY // 2, d + ROTARY // 2, d - ROTARY // 2)
    x = tl.load(heads + d, inside & (d < HEAD), 0.0).to(tl.float32)
    y = tl.load(heads + partner, inside & turns, 0.0).to(tl.float32)
    if gain is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1) / HEAD + eps)[:, None]
        x *= scale * tl.load(gain + d, d < HEAD, 0.0).to(tl.float32)
        y *= scale * tl.load(gain + partner, turns, 0.0).to(tl.float32)
    pair = tl.minimum(d, partner)
    cos, sin = tl.load(rope + pair, turns, 1.0), tl.load(rope + ROTARY // 2 + pair, turns, 0.0)
    return (x * cos + tl.where(d < ROTARY // 2, -y, y) * sin).to(heads.dtype.element_ty)


@triton.jit(do_not_specialize=["size", "batch"])
def attention_kernel(
    q, k, v, q_gain, k_gain, rope, k_ring, v_ring, position, first, partial, partial_lse, size, batch, eps,
    STREAMS: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD: tl.constexpr, ROTARY: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_T: tl.constexpr,
):  # fmt: skip
    """QK-norm, rotary, the cache write, and one split of one KV head's attention, for both streams' queries."""
    pair, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)  # a pair is a row and a KV head
    r, d = tl.arange(0, BLOCK_Q), tl.arange(0, BLOCK_D)
    asks, query = r < STREAMS * GROUP, (r // GROUP * batch * KV_HEADS + pair) * GROUP + r % GROUP
    queries = norm_and_rotate(q + query[:, None] * HEAD, asks[:, None], q_gain, rope, eps, HEAD, ROTARY, BLOCK_D)
    now = tl.load(position).to(tl.int32)
    ring = pair.to(tl.int64) * size * HEAD
    scale: tl.constexpr = HEAD**-0.5

    # The first split writes the new key and value, and starts its softmax from them. No split reads their slot.
    top = tl.full((BLOCK_Q,), -1e30, tl.float32)
    total = tl.zeros((BLOCK_Q,), tl.float32)
    out = tl.zeros((BLOCK_Q, BLOCK_D), tl.float32)
    if split == 0:
        one = tl.zeros((1, 1), tl.int32)
        new_k = norm_and_rotate(k + pair * HEAD + one, one == 0, k_gain, rope, eps, HEAD, ROTARY, BLOCK_D)
        new_v = tl.load(v + pair * HEAD + one + d, d < HEAD, 0.0)
        tl.store(k_ring + ring + now % size * HEAD + one + d, new_k, d < HEAD)
        tl.store(v_ring + ring + now % size * HEAD + one + d, new_v, d < HEAD)
        top = tl.sum(queries.to(tl.float32) * new_k.to(tl.float32), 1) * scale
        total += 1.0
        out += new_v.to(tl.float32)

    # The splits share out the positions that are filled, however large the ring is.
    oldest = tl.maximum(tl.load(first + pair // KV_HEADS).to(tl.int32), now - size + 1)
    share = tl.cdiv(tl.cdiv(now - oldest, splits), BLOCK_T) * BLOCK_T
    begin = oldest + split * share
    end = tl.minimum(begin + share, now)
    for start in range(begin, end, BLOCK_T):
        t = start + tl.arange(0, BLOCK_T)
        at, inside = ring + (t % size)[:, None] * HEAD + d, (t[:, None] < end) & (d < HEAD)
        keys, values = tl.load(k_ring + at, inside, 0.0), tl.load(v_ring + at, inside, 0.0)
        scores = tl.where(t < end, tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale, -1e30)
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        out = tl.dot(weights.to(values.dtype), values, out * decay[:, None], input_precision="ieee")
        top, total = new_top, total * decay + tl.sum(weights, 1)

    total = tl.maximum(total, 1e-30)  # a split can be empty
    place = query * splits + split
    tl.store(partial + place[:, None] * HEAD + d, out / total[:, None], asks[:, None] & (d < HEAD))
    tl.store(partial_lse + place, top + tl.log(total), asks)


@triton.jit
def merge_kernel(partial, partial_lse, out, SPLITS: tl.constexpr, HEAD: tl.constexpr, BLOCK_D: tl.constexpr):
    """Join one query's splits."""
    place, d = tl.program_id(0) * SPLITS + tl.arange(0, SPLITS), tl.arange(0, BLOCK_D)
    lse = tl.load(partial_lse + place)
    weights = tl.exp(lse - tl.max(lse, 0))
    parts = tl.load(partial + place[:, None] * HEAD + d, d < HEAD, 0.0)
    tl.store(out + tl.program_id(0) * HEAD + d, tl.sum(parts * weights[:, None], 0) / tl.sum(weights, 0), d < HEAD)


@triton.jit
def row_of(pointer, d, D: tl.constexpr):
    return tl.load(pointer + d, d < D, 0.0).to(tl.float32)


@triton.jit
def mix_kernel(x, gain, pool, state, predict, blend, takes, eps, D: tl.constexpr, BLOCK_D: tl.constexpr):
    """The shared FFN's two norms, three gates and blend, for one row of the batch."""
    row, batch, d = tl.program_id(0), tl.num_programs(0), tl.arange(0, BLOCK_D)
    a, p = row_of(x + row * D, d, D), row_of(x + (batch + row) * D, d, D)
    a *= tl.rsqrt(tl.sum(a * a, 0) / D + eps) * row_of(gain, d, D)
    p *= tl.rsqrt(tl.sum(p * p, 0) / D + eps) * row_of(gain, d, D)
    g = tl.sigmoid(tl.sum(a * row_of(pool, d, D) + p * row_of(pool + D, d, D), 0))
    tl.store(blend + row * D + d, g * a + (1 - g) * p, d < D)
    if state is not None:
        tl.store(takes + row, tl.sigmoid(tl.sum(a * row_of(state, d, D), 0)))
        row += batch
    tl.store(takes + row, tl.sigmoid(tl.sum(p * row_of(predict, d, D), 0)))


@triton.jit
def draw_kernel(scores, race, winners, top_p, vocab, BLOCK: tl.constexpr):
    """Top-p sampling for one row. Each round takes one pass to find the winner and one to weigh what lies above it."""
    scores += tl.program_id(0) * vocab
    race += tl.program_id(0) * vocab
    floor, winner, outside = float("-inf"), 0, True
    while outside:
        best, best_at = tl.full((BLOCK,), float("-inf"), tl.float32), tl.zeros((BLOCK,), tl.int32)
        tops = tl.full((BLOCK,), float("-inf"), tl.float32)
        for start in range(0, vocab, BLOCK):
            i = start + tl.arange(0, BLOCK)
            score, time = tl.load(scores + i, i < vocab, float("-inf")), tl.load(race + i, i < vocab, float("-inf"))
            leads = (score > floor) & (time > best)
            best, best_at, tops = tl.where(leads, time, best), tl.where(leads, i, best_at), tl.maximum(tops, score)
        winner = tl.min(tl.where(best == tl.max(best, 0), best_at, vocab - 1), 0)
        floor, top = tl.load(scores + winner), tl.max(tops, 0)
        above, total = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
        for start in range(0, vocab, BLOCK):
            i = start + tl.arange(0, BLOCK)
            score = tl.load(scores + i, i < vocab, float("-inf"))
            weight = tl.exp(score - top)
            above, total = above + tl.where(score > floor, weight, 0.0), total + weight
        outside = tl.sum(above, 0) > top_p * tl.sum(total, 0)
    tl.store(winners + tl.program_id(0), winner)
