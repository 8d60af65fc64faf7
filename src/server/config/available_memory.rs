//! The default memory limit, from what the container or the machine has.

use std::fs;
use std::path::Path;

use sysinfo::{
    MemoryRefreshKind, Pid, Process, ProcessRefreshKind, ProcessesToUpdate, RefreshKind, System,
};

use crate::server::Error;

const CGROUP_ROOT: &str = "/sys/fs/cgroup";
/// The process may take 64 MiB more than its limit, and a cgroup also counts the kernel's socket
/// buffers and page tables.
const MIN_HEADROOM: u64 = 80 << 20;

pub(crate) fn default_memory_limit() -> Result<u64, Error> {
    let unknown = |cause| {
        Error(format!(
            "cannot tell how much memory there is ({cause}); give --memory-limit"
        ))
    };
    let memory = RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram());
    let mut system = System::new_with_specifics(memory).map_err(unknown)?;
    let own = Pid::from_u32(std::process::id());
    system.refresh_processes_specifics(
        ProcessesToUpdate::Some(&[own]),
        false,
        ProcessRefreshKind::nothing(),
    );
    // The first is a container's limit, and the second that of a service within it or on a host.
    let cgroups = [
        system.cgroup_limits(),
        system.process(own).and_then(Process::cgroup_limits),
    ];
    let limits = cgroups
        .into_iter()
        .flatten()
        .map(|limits| limits.total_memory);
    let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let limits = limits.chain(lowest_memory_high(Path::new(CGROUP_ROOT), &membership));
    Ok(limit_within(limits.fold(system.total_memory(), u64::min)))
}

fn limit_within(available: u64) -> u64 {
    let headroom = MIN_HEADROOM.max(available.div_ceil(5));
    // A container too small for the headroom still gets a server that can do something.
    available.saturating_sub(headroom).max(available / 4)
}

/// The kernel throttles a cgroup that passes its `memory.high`, or an ancestor's. Only cgroup v2 has
/// that file. `membership` is the text of /proc/self/cgroup.
fn lowest_memory_high(root: &Path, membership: &str) -> Option<u64> {
    let own = membership
        .lines()
        .find_map(|line| line.strip_prefix("0::/"))?;
    let limits = Path::new(own).ancestors().filter_map(|group| {
        let text = fs::read_to_string(root.join(group).join("memory.high")).ok()?;
        // It is "max" where there is no limit.
        text.trim().parse().ok()
    });
    limits.min()
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    #[test]
    fn the_limit_and_the_margin_fit_a_container_of_256_mib_or_more() {
        for available in (256..5000).map(|mib| mib * MIB) {
            assert!(limit_within(available) + 64 * MIB < available);
        }
        assert_eq!(limit_within(256 * MIB), 176 * MIB);
        assert_eq!(limit_within(1000 * MIB), 800 * MIB);
        assert_eq!(limit_within(64 * MIB), 16 * MIB);
    }

    #[test]
    fn memory_high_is_the_lowest_on_the_way_to_the_root() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir_all(root.path().join("pod/server")).unwrap();
        let set = |group: &str, text| fs::write(root.path().join(group).join("memory.high"), text);
        let lowest = || lowest_memory_high(root.path(), "4:memory:/old\n0::/pod/server\n");
        set("pod/server", "max\n").unwrap();
        assert_eq!(lowest(), None);
        set("pod", "3000\n").unwrap();
        assert_eq!(lowest(), Some(3000));
        set("", "2000\n").unwrap();
        assert_eq!(lowest(), Some(2000));
        assert_eq!(lowest_memory_high(root.path(), "0::/\n"), Some(2000));
    }
}
