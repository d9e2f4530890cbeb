//! How much host memory can be pinned without waking the kernel's out-of-memory killer.

use std::fs::read_to_string;
use std::path::Path;

/// Where launchers say how many ranks share this machine: torchrun, Open MPI, MPICH and Intel
/// MPI, MVAPICH, Slurm. The innermost launcher comes first.
const RANK_VARIABLES: [&str; 5] = [
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "SLURM_STEP_TASKS_PER_NODE",
];

/// The files of one version of the cgroup memory controller.
struct Controller {
    /// Its entry in the controller list of a line of `/proc/self/cgroup`.
    name: &'static str,
    mount: &'static str,
    limits: &'static [&'static str],
    usage: &'static str,
    /// The keys of `memory.stat` that count page cache, which the kernel drops to make room.
    cache: [&'static str; 2],
}

const CONTROLLERS: [Controller; 2] = [
    Controller {
        name: "",
        mount: "sys/fs/cgroup",
        limits: &["memory.max", "memory.high"],
        usage: "memory.current",
        cache: ["active_file", "inactive_file"],
    },
    Controller {
        name: "memory",
        mount: "sys/fs/cgroup/memory",
        limits: &["memory.limit_in_bytes"],
        usage: "memory.usage_in_bytes",
        cache: ["total_active_file", "total_inactive_file"],
    },
];

/// The bytes that this process could still take: the least of the machine's available memory and
/// the room in each cgroup that holds the process.
pub fn usable_host_memory() -> u64 {
    usable_with(0)
}

/// The same if `pinned` bytes were given back, which may have been pinned in another cgroup.
pub fn usable_with(pinned: u64) -> u64 {
    usable_under(Path::new("/"), pinned)
}

/// How many ranks of this job run on this machine. At least 1.
pub fn local_ranks() -> u64 {
    RANK_VARIABLES
        .iter()
        .find_map(|name| most_ranks(&std::env::var(name).ok()?))
        .unwrap_or(1)
}

/// The largest count in a plain number, or in Slurm's list of counts by node: `4(x2),3`.
fn most_ranks(list: &str) -> Option<u64> {
    list.split(',')
        .filter_map(|entry| entry.split('(').next()?.trim().parse().ok())
        .filter(|&ranks| ranks > 0)
        .max()
}

fn usable_under(root: &Path, pinned: u64) -> u64 {
    let meminfo = read_to_string(root.join("proc/meminfo")).unwrap_or_default();
    let machine = field(&meminfo, "MemAvailable:").map_or_else(free_memory, |kib| kib << 10);
    let memberships = read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    CONTROLLERS
        .iter()
        .filter_map(|controller| controller.least_room(root, &memberships, pinned))
        .fold(machine + pinned, u64::min)
}

/// For sandboxes with no `/proc`. It leaves out the page cache, so it errs low.
fn free_memory() -> u64 {
    // SAFETY: `sysconf` has no preconditions.
    let [pages, size] =
        [libc::_SC_AVPHYS_PAGES, libc::_SC_PAGESIZE].map(|name| unsafe { libc::sysconf(name) });
    pages.max(0) as u64 * size.max(0) as u64
}

impl Controller {
    /// A container may see only its own group, at the top of the mount, while its membership
    /// gives the host's path. Walking up past folders that are missing covers that too.
    fn least_room(&self, root: &Path, memberships: &str, pinned: u64) -> Option<u64> {
        let group = memberships.lines().find_map(|line| {
            let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
            controllers
                .split(',')
                .any(|name| name == self.name)
                .then_some(group)
        })?;
        let mount = root.join(self.mount);
        Path::new(group)
            .ancestors()
            .filter_map(|group| self.room(&mount.join(group), pinned))
            .min()
    }

    fn room(&self, group: &Path, pinned: u64) -> Option<u64> {
        let number = |file: &str| {
            read_to_string(group.join(file))
                .ok()?
                .trim()
                .parse::<u64>()
                .ok()
        };
        let limit = self.limits.iter().filter_map(|file| number(file)).min()?;
        let stat = read_to_string(group.join("memory.stat")).unwrap_or_default();
        let cache: u64 = self.cache.iter().filter_map(|key| field(&stat, key)).sum();
        Some(
            limit.saturating_sub(
                number(self.usage)
                    .unwrap_or(0)
                    .saturating_sub(cache + pinned),
            ),
        )
    }
}

fn field(table: &str, key: &str) -> Option<u64> {
    table.lines().find_map(|line| {
        line.strip_prefix(key)?
            .split_whitespace()
            .next()?
            .parse()
            .ok()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn usable_with(files: &[(&str, &str)]) -> u64 {
        usable_beside(0, files)
    }

    fn usable_beside(pinned: u64, files: &[(&str, &str)]) -> u64 {
        let root = tempfile::tempdir().unwrap();
        let meminfo = ("proc/meminfo", "MemFree: 1 kB\nMemAvailable:    100 kB\n");
        for (name, text) in files.iter().chain([&meminfo]) {
            let path = root.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        usable_under(root.path(), pinned)
    }

    #[test]
    fn with_no_cgroup_the_machine_decides() {
        assert_eq!(usable_with(&[]), 100 << 10);
    }

    #[test]
    fn a_parent_group_limits_and_its_cache_is_room() {
        let usable = usable_with(&[
            ("proc/self/cgroup", "0::/job/step\n"),
            ("sys/fs/cgroup/job/step/memory.max", "max\n"),
            ("sys/fs/cgroup/job/memory.max", "9000\n"),
            ("sys/fs/cgroup/job/memory.current", "5000\n"),
            (
                "sys/fs/cgroup/job/memory.stat",
                "anon 4700\ninactive_file 200\nactive_file 100\n",
            ),
        ]);
        assert_eq!(usable, 4300);
    }

    #[test]
    fn a_version_1_container_sees_its_group_at_the_top() {
        let usable = usable_with(&[
            (
                "proc/self/cgroup",
                "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n",
            ),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "8000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "1000\n"),
        ]);
        assert_eq!(usable, 7000);
    }

    #[test]
    fn what_jobs_have_pinned_counts_as_usable_within_the_groups_limit() {
        let group = [
            ("proc/self/cgroup", "0::/job\n"),
            ("sys/fs/cgroup/job/memory.max", "9000\n"),
            ("sys/fs/cgroup/job/memory.current", "5000\n"),
        ];
        assert_eq!(usable_beside(1 << 10, &[]), 101 << 10);
        assert_eq!(
            [1000, 50_000].map(|it| usable_beside(it, &group)),
            [5000, 9000]
        );
    }

    #[test]
    fn rank_counts() {
        let counts = ["8", "2(x3),4,1", "0", "", "many"].map(most_ranks);
        assert_eq!(counts, [Some(8), Some(4), None, None, None]);
    }
}
