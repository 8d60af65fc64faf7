// Sets or adds elements by index. A line's target positions are divided among `group` threads, each of which goes
// through the updates in order, so the result does not depend on timing.

fn run(block: u32) {
    let line = block * (THREADS / p.group) + thread / p.group;
    if line >= p.lines { return; }
    let rows = vec3(indices_row(line), updates_row(line), target_row(line));
    for (var j = 0u; j < p.count; j++) {
        let index = checked(indices_get_i64(rows.x, j));
        if index == OUTSIDE { return; }
        if ((index ^ thread) & (p.group - 1u)) != 0u { continue; }
        var update = updates_get_{T}(rows.y, j);
        if p.adds != 0u { update = add_{T}(target_get_{T}(rows.z, index), update); }
        target_put_{T}(rows.z, index, update);
    }
}
