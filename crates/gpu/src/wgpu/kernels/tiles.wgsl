// The product of two tiles by one block, for matmul, convolution and attention. The threads form a 16 by 16 grid,
// and each keeps four rows by four columns of every 64 by 64 square of the result in registers.
//
// Both operands are lines along the depth. A template has `line_start(side, line)` and
// `line_element(side, start, d)`, and may have a SPAN of two squares each way.

const SPAN = 1u;
const STEP = 16u;
// Each element packs four lines. One element of padding spreads a step's writes over the banks of shared memory.
const PITCH = 16u * SPAN + 1u;

alias Four = vec4<{T}>;
// Each has four rows of one column.
alias Sums = array<Four, 4u * SPAN * SPAN>;
alias Fetched = array<Four, SPAN>;

var<workgroup> lefts: array<Four, STEP * PITCH>;
var<workgroup> rights: array<Four, STEP * PITCH>;

fn own_row(nth: u32) -> u32 { return nth / (4u * SPAN) * 64u + thread / 16u * 4u; }
fn own_column(nth: u32) -> u32 { return nth / 4u % SPAN * 64u + thread % 16u * 4u + nth % 4u; }

// What one thread loads of an operand: four lines of each square, at one depth of each step.
struct Source { side: u32, four: u32, d: u32, starts: array<vec4<u32>, SPAN> }

// Lines past the end repeat the last. With `along`, neighbouring threads read along a line, not across lines.
fn source(side: u32, first: u32, lines: u32, along: bool) -> Source {
    var made = Source(side, select(thread % 16u, thread / 16u, along), select(thread / 16u, thread % 16u, along), array<vec4<u32>, SPAN>());
    for (var square = 0u; square < SPAN; square++) {
        let own = first + min(vec4(0u, 1u, 2u, 3u) + square * 64u + made.four * 4u, vec4(lines - 1u));
        made.starts[square] = vec4(line_start(side, own.x), line_start(side, own.y), line_start(side, own.z), line_start(side, own.w));
    }
    return made;
}

fn fetched(own: Source, first: u32, depth: u32) -> Fetched {
    var fours: Fetched;
    let d = first + own.d;
    if d >= depth { return fours; }
    for (var square = 0u; square < SPAN; square++) {
        let starts = own.starts[square];
        fours[square] = Four(
            line_element(own.side, starts.x, d), line_element(own.side, starts.y, d),
            line_element(own.side, starts.z, d), line_element(own.side, starts.w, d),
        );
    }
    return fours;
}

fn add_step(sums: ptr<function, Sums>) {
    for (var d = 0u; d < STEP; d++) {
        for (var down = 0u; down < SPAN; down++) {
            let left = lefts[d * PITCH + down * 16u + thread / 16u];
            for (var along = 0u; along < SPAN; along++) {
                let right = rights[d * PITCH + along * 16u + thread % 16u];
                for (var j = 0u; j < 4u; j++) {
                    let nth = (down * SPAN + along) * 4u + j;
                    (*sums)[nth] = four_multiply_adds_{T}(left, right[j], (*sums)[nth]);
                }
            }
        }
    }
}

// Every thread of the block must call this. Each step is fetched while the one before is multiplied.
// `wanted` is how many rows and columns the result has.
fn product(left: Source, right: Source, depth: u32, wanted: vec2<u32>) -> Sums {
    var sums: Sums;
    let is_busy = (own_row(0u) < wanted.x) & (own_column(0u) < wanted.y);
    for (var first = 0u; first < depth + STEP; first += STEP) {
        let next_lefts = fetched(left, first, depth);
        let next_rights = fetched(right, first, depth);
        if is_busy & (first > 0u) { add_step(&sums); }
        workgroupBarrier();
        if first >= depth { break; }
        for (var square = 0u; square < SPAN; square++) {
            lefts[left.d * PITCH + square * 16u + left.four] = next_lefts[square];
            rights[right.d * PITCH + square * 16u + right.four] = next_rights[square];
        }
        workgroupBarrier();
    }
    return sums;
}

// Gives each wanted sum to the template's `deliver`, with its place counted from the corner.
fn deliver_all(sums: Sums, corner: vec2<u32>, wanted: vec2<u32>) {
    for (var nth = 0u; nth < 4u * SPAN * SPAN; nth++) {
        let four = sums[nth];
        for (var i = 0u; i < 4u; i++) {
            let place = vec2(own_row(nth) + i, own_column(nth));
            if all(place < wanted) { deliver(corner + place, four[i]); }
        }
    }
}
