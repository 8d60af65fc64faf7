// How a launch's threads share its work. Each template has a `run`, which is given its block's number.

// The thread's index within its block.
var<private> thread: u32;

@compute @workgroup_size(THREADS) fn main(
    @builtin(workgroup_id) place: vec3<u32>,
    @builtin(num_workgroups) grid: vec3<u32>,
    @builtin(local_invocation_index) index: u32,
) {
    thread = index;
    let block = place.y * grid.x + place.x;
    if block < p.blocks { run(block); }
}

fn pieces(count: u32, size: u32) -> u32 { return (count + size - 1u) / size; }

// A thread sums this many terms separately before it adds them to its total, so that a long f32 sum stays accurate.
const BATCH = 64u;

var<workgroup> offered: array<{T}, THREADS>;

// Gives each thread the combination of its group's values. A group is a power of two, and every thread of
// the block must call this. The template says what `combined` does with the `manner`.
fn across(group: u32, value: {T}, manner: u32) -> {T} {
    if group == 1u { return value; }
    let lane = thread % group;
    var own = value;
    offered[thread] = own;
    workgroupBarrier();
    for (var distance = group / 2u; distance > 0u; distance /= 2u) {
        if lane < distance {
            own = combined(own, offered[thread + distance], manner);
            offered[thread] = own;
        }
        workgroupBarrier();
    }
    own = offered[thread - lane];
    workgroupBarrier();
    return own;
}

var<workgroup> votes: atomic<u32>;

// A barrier must come between this and the vote.
fn open_vote() {
    if thread == 0u { atomicStore(&votes, 0u); }
}

// Whether any thread of the block votes true. Every thread must call this, and only once.
fn vote(yes: bool) -> bool {
    if yes { atomicStore(&votes, 1u); }
    workgroupBarrier();
    return atomicLoad(&votes) != 0u;
}

// Whether a group must go through code that calls `across`, given whether it wants to. Groups that share a
// block share its barriers, so they all go if one does. An earlier `across` is the barrier that the vote needs.
fn must_join(group: u32, wants: bool) -> bool {
    if (group == 1u) | (group == THREADS) { return wants; }
    return vote(wants);
}

const SUMMING = 0u;
const TOPPING = 1u;

fn combined(a: {T}, b: {T}, manner: u32) -> {T} {
    if manner == SUMMING { return add_{T}(a, b); }
    return maximum_{T}(a, b);
}
