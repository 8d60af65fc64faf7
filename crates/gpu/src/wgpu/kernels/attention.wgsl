// Attention. A block takes a tile of one head's queries, and loops over tiles of keys with a running softmax.
// Values wider than a tile need one block for each tile of their width.
//
// A hidden key has the weight 0, which does not cancel a value that is NaN or infinite. So a block whose sums are
// not all finite loops over the keys again, and skips each hidden one.

const QUERIES = 0u;
const KEYS = 1u;
const VALUES = 2u;

// A line of values is one of their columns.
fn line_start(side: u32, line: u32) -> u32 {
    if side == QUERIES { return query_row(line); }
    if side == KEYS { return key_row(line); }
    return line;
}

fn line_element(side: u32, start: u32, d: u32) -> {T} {
    if side == QUERIES { return query_get_{T}(start, d); }
    if side == KEYS { return key_get_{T}(start, d); }
    return value_get_{T}(value_row(d), start);
}

fn deliver(place: vec2<u32>, sum: {T}) { output_put_{T}(output_row(place.x), place.y, sum); }

fn four_combined(a: Four, b: Four, manner: u32) -> Four {
    var all_four = a;
    for (var i = 0u; i < 4u; i++) { all_four[i] = combined(all_four[i], b[i], manner); }
    return all_four;
}

// Combines the values of the sixteen threads that share the same rows. Every thread of the block must call this.
fn across_rows(own: Four, manner: u32) -> Four {
    lefts[thread] = own;
    workgroupBarrier();
    let first = thread / 16u * 16u;
    var total = lefts[first];
    for (var other = 1u; other < 16u; other++) { total = four_combined(total, lefts[first + other], manner); }
    workgroupBarrier();
    return total;
}

// What the mask adds to a score, which is -infinity for a key that the query does not see.
fn penalty(head: u32, query: u32, key: u32) -> {T} {
    if (query >= p.queries) | (key >= p.keys) | (i64(key) > i64(query) + p.causal_offset_i64) { return lowest_{T}(); }
    if !mask_is_present { return {T}(0); }
    let mask = mask_get_{T}(mask_row(head * p.queries + query), key);
    if mask_is_whole { return select(lowest_{T}(), {T}(0), is_true_{T}(mask)); }
    return mask;
}

fn hides(added: {T}) -> bool { return is_equal_{T}(added, lowest_{T}()); }

fn masked(score: {T}, added: {T}) -> {T} {
    if hides(added) { return added; }
    let scaled_score = times_{T}(score, p.scale_{T});
    if !mask_is_present | mask_is_whole { return scaled_score; }
    return add_{T}(scaled_score, added);
}

// As `add_step`, where a hidden key has the weight (`share`) -infinity.
fn add_seen_step(sums: ptr<function, Sums>) {
    for (var d = 0u; d < STEP; d++) {
        let shares = lefts[d * PITCH + thread / 16u];
        let values = rights[d * PITCH + thread % 16u];
        let is_hidden = vec4(hides(shares.x), hides(shares.y), hides(shares.z), hides(shares.w));
        for (var j = 0u; j < 4u; j++) {
            (*sums)[j] = select(four_multiply_adds_{T}(shares, values[j], (*sums)[j]), (*sums)[j], is_hidden);
        }
    }
}

// Writes the block's results, and returns whether this thread's sums were all finite.
fn attend(block: u32, skips_hidden: bool) -> bool {
    let down = pieces(p.queries, TILE);
    let along = pieces(p.value_size, TILE);
    let head = block / along / down;
    let top = block / along % down * TILE;
    let corner = vec2(head * p.queries + top, block % along * TILE);
    let wanted = vec2(min(p.queries - top, TILE), p.value_size - corner.y);
    let first_key = head / p.sharing * p.keys;
    let end = u32(clamp(i64(top + wanted.x) + p.causal_offset_i64, 0li, i64(p.keys)));
    let queries = source(QUERIES, corner.x, wanted.x, true);
    let values = source(VALUES, corner.y, wanted.y, false);
    var sums: Sums;
    var totals: Four;
    var tops = Four(lowest_{T}());
    for (var first = 0u; first < end; first += TILE) {
        let keys = source(KEYS, first_key + first, end - first, true);
        var scores = product(queries, keys, p.size, vec2(wanted.x, end - first));
        var best = tops;
        // A bit for each of the thread's scores.
        var hidden = 0u;
        for (var j = 0u; j < 4u; j++) {
            for (var i = 0u; i < 4u; i++) {
                let added = penalty(head, top + own_row(0u) + i, first + own_column(j));
                hidden |= u32(hides(added)) << (4u * j + i);
                scores[j][i] = masked(scores[j][i], added);
            }
            best = four_combined(best, scores[j], TOPPING);
        }
        best = across_rows(best, TOPPING);
        for (var i = 0u; i < 4u; i++) {
            let base = select(best[i], {T}(0), is_equal_{T}(best[i], lowest_{T}()));
            let fade = share_{T}(subtract_{T}(tops[i], base));
            totals[i] = times_{T}(totals[i], fade);
            for (var j = 0u; j < 4u; j++) {
                sums[j][i] = times_{T}(sums[j][i], fade);
                scores[j][i] = share_{T}(subtract_{T}(scores[j][i], base));
                totals[i] = add_{T}(totals[i], scores[j][i]);
                if skips_hidden & (((hidden >> (4u * j + i)) & 1u) != 0u) { scores[j][i] = lowest_{T}(); }
            }
        }
        tops = best;
        // The softmax weights now become the left operand. For each step, a quarter of the threads hold them.
        for (var done = 0u; done < min(TILE, end - first); done += STEP) {
            if own_column(0u) / STEP == done / STEP {
                for (var j = 0u; j < 4u; j++) { lefts[own_column(j) % STEP * PITCH + thread / 16u] = scores[j]; }
            }
            rights[values.d * PITCH + values.four] = fetched(values, first_key + first + done, first_key + end)[0];
            workgroupBarrier();
            if (own_row(0u) < wanted.x) & (own_column(0u) < wanted.y) {
                if skips_hidden { add_seen_step(&sums); } else { add_step(&sums); }
            }
            workgroupBarrier();
        }
    }
    totals = across_rows(totals, SUMMING);
    var are_finite = true;
    for (var j = 0u; j < 4u; j++) {
        for (var i = 0u; i < 4u; i++) {
            are_finite &= is_bounded_{T}(sums[j][i]);
            sums[j][i] = select({T}(0), over_{T}(sums[j][i], totals[i]), is_true_{T}(totals[i]));
        }
    }
    deliver_all(sums, corner, wanted);
    return are_finite;
}

fn run(block: u32) {
    open_vote();
    for (var attempt = 1u; attempt <= 2u; attempt++) {
        let are_finite = attend(block, attempt == 2u);
        if attempt == 2u { break; }
        if !vote(!are_finite) { break; }
    }
}
