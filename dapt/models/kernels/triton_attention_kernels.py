"""Device code of attention over a flat token stream. `triton_attention` launches it.

A program owns `BLOCK` tokens of one head, and visits the tokens of their rows `STEP` at a time.
`i` indexes queries and `j` keys; a `d_` prefix marks a gradient. Scores are in base-2 units.

NEZHA adds table[clamp(j - i, -R, R) + R] to key j and value j, where R is `MAX_DISTANCE`. The
table is sinusoidal, so for |j - i| <= R that row equals sinusoid(j) rotated by the angle of R - i.
The kernels rotate the query once and use one more matmul. Beyond R, it is the first or last row.
"""

import triton
import triton.language as tl

from dapt.models.kernels.triton_common import compute_dropout_scale, load_tile, store_tile

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _load_row_bounds(ROW_START, ROW_END, tokens, token_count):
    start = tl.load(ROW_START + tokens, tokens < token_count, token_count - 1)
    return start, tl.load(ROW_END + tokens, tokens < token_count, token_count)


@triton.jit
def _load_end_rows(END_ROWS, D: tl.constexpr):
    columns = tl.arange(0, D)[None, :]
    return tl.load(END_ROWS + columns), tl.load(END_ROWS + D + columns)


@triton.jit
def _rotate_pairs(tile, angles, SIGN: tl.constexpr):
    even, odd = tl.split(tl.reshape(tile.to(tl.float32), (tile.shape[0], tile.shape[1] // 2, 2)))
    sin, cos = tl.split(tl.reshape(angles, (tile.shape[0], tile.shape[1] // 2, 2)))
    sin = sin * SIGN
    return tl.reshape(tl.join(even * cos - odd * sin, even * sin + odd * cos), tile.shape)


@triton.jit
def _project_on_table(tile, angles, END_ROWS):
    """Return the rotated tile, and its dot products with the table's first and last rows."""
    first_row, last_row = _load_end_rows(END_ROWS, tile.shape[1])
    rotated = _rotate_pairs(tile, angles, 1.0).to(tile.dtype)
    return rotated, tl.sum(tile * first_row, 1), tl.sum(tile * last_row, 1)


@triton.jit
def _select_by_distance(before, inside, after, distance, MAX_DISTANCE: tl.constexpr):
    inside_or_after = tl.where(distance > MAX_DISTANCE, after, inside)
    return tl.where(distance < -MAX_DISTANCE, before, inside_or_after)


@triton.jit
def _score_queries(projection, sinusoids, distance, MAX_DISTANCE: tl.constexpr):
    """Return the relative term as (queries, keys)."""
    rotated, on_first, on_last = projection
    inside = tl.dot(rotated, tl.trans(sinusoids))
    return _select_by_distance(on_first[:, None], inside, on_last[:, None], distance, MAX_DISTANCE)


@triton.jit
def _score_keys(projection, sinusoids, distance, MAX_DISTANCE: tl.constexpr):
    """Return the relative term as (keys, queries)."""
    rotated, on_first, on_last = projection
    inside = tl.dot(sinusoids, tl.trans(rotated))
    return _select_by_distance(on_first[None, :], inside, on_last[None, :], distance, MAX_DISTANCE)


@triton.jit
def _accumulate_buckets(
    before, inside, after, weights, sinusoids, distance, MAX_DISTANCE: tl.constexpr
):
    unclipped = tl.where(tl.abs(distance) <= MAX_DISTANCE, weights, 0.0)
    before += tl.sum(tl.where(distance < -MAX_DISTANCE, weights, 0.0), 1)
    after += tl.sum(tl.where(distance > MAX_DISTANCE, weights, 0.0), 1)
    return before, inside + tl.dot(unclipped.to(sinusoids.dtype), sinusoids), after


@triton.jit
def _combine_buckets(before, inside, after, angles, END_ROWS):
    """Return the weighted sum of table rows that the buckets stand for."""
    first_row, last_row = _load_end_rows(END_ROWS, inside.shape[1])
    clipped = before[:, None] * first_row + after[:, None] * last_row
    return _rotate_pairs(inside, angles, -1.0) + clipped


@triton.jit(do_not_specialize=["token_count"])
def compute_output(
    QKV, ROW_START, ROW_END, SINUSOIDS, ANGLES, END_ROWS, SEED, OUT, LSE, token_count,
    HEADS: tl.constexpr, D: tl.constexpr, MAX_DISTANCE: tl.constexpr, RATE: tl.constexpr,
    BLOCK: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    head, i = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS * BLOCK + tl.arange(0, BLOCK)
    WIDTH: tl.constexpr = HEADS * D
    QKV += head * D
    seed = tl.load(SEED)
    start, end = _load_row_bounds(ROW_START, ROW_END, i, token_count)
    query = load_tile(QKV, i, 3 * WIDTH, token_count, D)
    out, total = tl.zeros((BLOCK, D), tl.float32), tl.zeros((BLOCK,), tl.float32)
    maximum = tl.full((BLOCK,), -1e30, tl.float32)
    if MAX_DISTANCE > 0:
        projection = _project_on_table(query, load_tile(ANGLES, i, D, token_count, D), END_ROWS)
        before, inside, after = tl.zeros_like(total), tl.zeros_like(out), tl.zeros_like(total)
    for offset in range(tl.min(start), tl.max(end), STEP):
        j = offset + tl.arange(0, STEP)
        scores = tl.dot(query, tl.trans(load_tile(QKV + WIDTH, j, 3 * WIDTH, token_count, D)))
        if MAX_DISTANCE > 0:
            sinusoids = load_tile(SINUSOIDS, j, D, token_count, D)
            distance = j[None, :] - i[:, None]
            scores += _score_queries(projection, sinusoids, distance, MAX_DISTANCE)
        same_row = (j[None, :] >= start[:, None]) & (j[None, :] < end[:, None])
        scores = tl.where(same_row, scores * (D**-0.5 * LOG2_E), -float("inf"))
        new_maximum = tl.maximum(maximum, tl.max(scores, 1))
        correction, weights = tl.exp2(maximum - new_maximum), tl.exp2(scores - new_maximum[:, None])
        maximum, total = new_maximum, total * correction + tl.sum(weights, 1)
        if RATE > 0:
            weights *= compute_dropout_scale(seed, i[:, None] * HEADS + head, j[None, :], RATE)
        value = load_tile(QKV + 2 * WIDTH, j, 3 * WIDTH, token_count, D)
        out = out * correction[:, None] + tl.dot(weights.to(value.dtype), value)
        if MAX_DISTANCE > 0:
            before, inside, after = _accumulate_buckets(
                before * correction, inside * correction[:, None], after * correction,
                weights, sinusoids, distance, MAX_DISTANCE,
            )  # fmt: skip
    if MAX_DISTANCE > 0:
        angles = load_tile(ANGLES, i, D, token_count, D)
        out += _combine_buckets(before, inside, after, angles, END_ROWS)
    store_tile(OUT + head * D, i, WIDTH, token_count, out / total[:, None])
    tl.store(LSE + head * token_count + i, maximum + tl.log2(total), i < token_count)


@triton.jit(do_not_specialize=["token_count"])
def compute_query_gradient(
    QKV, ROW_START, ROW_END, SINUSOIDS, ANGLES, END_ROWS, SEED, OUT, LSE, D_OUT, DELTA, D_QKV,
    token_count, HEADS: tl.constexpr, D: tl.constexpr, MAX_DISTANCE: tl.constexpr,
    RATE: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Also write `DELTA`, which `compute_key_value_gradient` reads."""
    head, i = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS * BLOCK + tl.arange(0, BLOCK)
    WIDTH: tl.constexpr = HEADS * D
    QKV += head * D
    seed = tl.load(SEED)
    start, end = _load_row_bounds(ROW_START, ROW_END, i, token_count)
    query = load_tile(QKV, i, 3 * WIDTH, token_count, D)
    d_out = load_tile(D_OUT + head * D, i, WIDTH, token_count, D)
    delta = tl.sum(d_out.to(tl.float32) * load_tile(OUT + head * D, i, WIDTH, token_count, D), 1)
    tl.store(DELTA + head * token_count + i, delta, i < token_count)
    lse = tl.load(LSE + head * token_count + i, i < token_count, 0.0)
    d_query = tl.zeros((BLOCK, D), tl.float32)
    if MAX_DISTANCE > 0:
        angles = load_tile(ANGLES, i, D, token_count, D)
        projection = _project_on_table(query, angles, END_ROWS)
        d_projection = _project_on_table(d_out, angles, END_ROWS)
        before, inside, after = tl.zeros_like(lse), tl.zeros_like(d_query), tl.zeros_like(lse)
    for offset in range(tl.min(start), tl.max(end), STEP):
        j = offset + tl.arange(0, STEP)
        key = load_tile(QKV + WIDTH, j, 3 * WIDTH, token_count, D)
        value = load_tile(QKV + 2 * WIDTH, j, 3 * WIDTH, token_count, D)
        scores, d_weights = tl.dot(query, tl.trans(key)), tl.dot(d_out, tl.trans(value))
        if MAX_DISTANCE > 0:
            sinusoids = load_tile(SINUSOIDS, j, D, token_count, D)
            distance = j[None, :] - i[:, None]
            scores += _score_queries(projection, sinusoids, distance, MAX_DISTANCE)
            d_weights += _score_queries(d_projection, sinusoids, distance, MAX_DISTANCE)
        same_row = (j[None, :] >= start[:, None]) & (j[None, :] < end[:, None])
        weights = tl.where(same_row, tl.exp2(scores * (D**-0.5 * LOG2_E) - lse[:, None]), 0.0)
        if RATE > 0:
            d_weights *= compute_dropout_scale(seed, i[:, None] * HEADS + head, j[None, :], RATE)
        d_scores = weights * (d_weights - delta[:, None])
        d_query += tl.dot(d_scores.to(key.dtype), key)
        if MAX_DISTANCE > 0:
            before, inside, after = _accumulate_buckets(
                before, inside, after, d_scores, sinusoids, distance, MAX_DISTANCE
            )
    if MAX_DISTANCE > 0:
        # Loading the angles again keeps them out of the registers during the loop.
        angles = load_tile(ANGLES, i, D, token_count, D)
        d_query += _combine_buckets(before, inside, after, angles, END_ROWS)
    store_tile(D_QKV + head * D, i, 3 * WIDTH, token_count, d_query * D**-0.5)


@triton.jit(do_not_specialize=["token_count"])
def compute_key_value_gradient(
    QKV, ROW_START, ROW_END, SINUSOIDS, ANGLES, END_ROWS, SEED, OUT, LSE, D_OUT, DELTA, D_QKV,
    token_count, HEADS: tl.constexpr, D: tl.constexpr, MAX_DISTANCE: tl.constexpr,
    RATE: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Score tiles are (keys, queries) here, so that none is transposed in registers."""
    head, j = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS * BLOCK + tl.arange(0, BLOCK)
    WIDTH: tl.constexpr = HEADS * D
    QKV += head * D
    seed = tl.load(SEED)
    start, end = _load_row_bounds(ROW_START, ROW_END, j, token_count)
    key = load_tile(QKV + WIDTH, j, 3 * WIDTH, token_count, D)
    value = load_tile(QKV + 2 * WIDTH, j, 3 * WIDTH, token_count, D)
    d_key, d_value = tl.zeros((BLOCK, D), tl.float32), tl.zeros((BLOCK, D), tl.float32)
    if MAX_DISTANCE > 0:
        sinusoids = load_tile(SINUSOIDS, j, D, token_count, D)
    for offset in range(tl.min(start), tl.max(end), STEP):
        i = offset + tl.arange(0, STEP)
        query = load_tile(QKV, i, 3 * WIDTH, token_count, D)
        d_out = load_tile(D_OUT + head * D, i, WIDTH, token_count, D)
        lse = tl.load(LSE + head * token_count + i, i < token_count, 0.0)
        delta = tl.load(DELTA + head * token_count + i, i < token_count, 0.0)
        scores, d_weights = tl.dot(key, tl.trans(query)), tl.dot(value, tl.trans(d_out))
        if MAX_DISTANCE > 0:
            angles, distance = load_tile(ANGLES, i, D, token_count, D), j[:, None] - i[None, :]
            projection = _project_on_table(query, angles, END_ROWS)
            d_projection = _project_on_table(d_out, angles, END_ROWS)
            scores += _score_keys(projection, sinusoids, distance, MAX_DISTANCE)
            d_weights += _score_keys(d_projection, sinusoids, distance, MAX_DISTANCE)
        same_row = (i[None, :] >= start[:, None]) & (i[None, :] < end[:, None])
        weights = tl.where(same_row, tl.exp2(scores * (D**-0.5 * LOG2_E) - lse[None, :]), 0.0)
        kept_weights = weights
        if RATE > 0:
            scale = compute_dropout_scale(seed, i[None, :] * HEADS + head, j[:, None], RATE)
            kept_weights, d_weights = weights * scale, d_weights * scale
        d_value += tl.dot(kept_weights.to(d_out.dtype), d_out)
        d_key += tl.dot((weights * (d_weights - delta[None, :])).to(query.dtype), query)
    D_QKV += head * D
    store_tile(D_QKV + WIDTH, j, 3 * WIDTH, token_count, d_key * D**-0.5)
    store_tile(D_QKV + 2 * WIDTH, j, 3 * WIDTH, token_count, d_value)
