//! What Linux says of the machine.

use std::path::Path;

const NODES: &str = "sys/devices/system/node";
/// Kernel modules through which another device gets GPU memory with no call to CUDA.
const PEER_MODULES: [&str; 5] = [
    "nvidia_peermem",
    "nv_peer_mem",
    "efa_nv_peermem",
    "gdrdrv",
    "nvidia_fs",
];

/// Whether a program could register memory with another device unseen.
pub fn has_peer_module(root: &Path) -> bool {
    (PEER_MODULES.iter()).any(|name| root.join("sys/module").join(name).exists())
}

/// The NUMA nodes to take memory from: those of `named`, and then any others. Some drivers crash when
/// they are asked for a node that has no memory, so those are left out.
pub fn nodes_with_memory(root: &Path, named: impl Iterator<Item = i32>) -> Vec<i32> {
    let folder = root.join(NODES);
    let list = std::fs::read_to_string(folder.join("has_memory")).unwrap_or_default();
    let listed = Vec::from_iter(list.trim().split(',').filter_map(range_in).flatten());
    // A sandbox may hide nodes that the driver can use.
    let is_empty = |node| {
        !listed.is_empty() && !listed.contains(&node) && folder.join(format!("node{node}")).exists()
    };
    let mut nodes = Vec::new();
    for node in named.chain(listed.iter().copied()) {
        if !nodes.contains(&node) && !is_empty(node) {
            nodes.push(node);
        }
    }
    nodes
}

/// `3` or `0-2`.
fn range_in(text: &str) -> Option<std::ops::RangeInclusive<i32>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    Some(first.parse().ok()?..=last.parse().ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_loaded_peer_module_counts() {
        let root = tempfile::tempdir().unwrap();
        for (module, counts) in [("nvidia_uvm", false), ("nvidia_peermem", true)] {
            std::fs::create_dir_all(root.path().join("sys/module").join(module)).unwrap();
            assert_eq!(has_peer_module(root.path()), counts);
        }
    }

    #[test]
    fn named_nodes_come_first_unless_they_are_known_to_be_empty() {
        let root = tempfile::tempdir().unwrap();
        let nodes = |named: &[i32]| nodes_with_memory(root.path(), named.iter().copied());
        assert_eq!(nodes(&[1, 0, 1]), [1, 0]);
        let folder = root.path().join(NODES);
        std::fs::create_dir_all(folder.join("node1")).unwrap();
        std::fs::write(folder.join("has_memory"), "0,2-3\n").unwrap();
        assert_eq!(nodes(&[3]), [3, 0, 2]);
        assert_eq!(nodes(&[1, 7]), [7, 0, 2, 3]);
    }
}
