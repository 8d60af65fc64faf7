// Merges each line's runs in pairs, and keeps the first `kept` of each. An entry's new position is its old one plus
// the number of its partner run's entries that come before it. A missing partner is all fillers.

fn entry_of(line: u32, nth: u32, place: u32) -> Entry {
    if nth >= p.count { return FILLER; }
    return runs_entry((line * p.count + nth) * p.length + place);
}

fn run(block: u32) {
    let i = block * THREADS + thread;
    let pairs = pieces(p.count, 2u);
    let place = i % p.length;
    let nth = i / p.length % (2u * pairs);
    let line = i / p.length / (2u * pairs);
    if line >= p.lines { return; }
    let entry = entry_of(line, nth, place);
    var before = 0u;
    var after = p.length;
    while before < after {
        let middle = (before + after) / 2u;
        let other = entry_of(line, nth ^ 1u, middle);
        if select(precedes(other, entry), !precedes(entry, other), nth % 2u == 1u) { before = middle + 1u; } else { after = middle; }
    }
    if place + before < p.kept { merged_set_entry((line * pairs + nth / 2u) * p.kept + place + before, entry); }
}
