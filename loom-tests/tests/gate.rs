//! The hand-over between launching threads and the pager.
//!
//! `memory` stands for what kernels use and the pager moves. It is a plain cell, so loom fails a
//! model in which a launch and a move are not ordered.

#![cfg(loom)]

use loom::cell::Cell;
use loom::sync::Arc;
use loom::sync::atomic::{AtomicBool, Ordering::Relaxed};
use loom::thread;
use ulms_core::gate::{Gate, Mode};
use ulms_loom_tests::{explore, spawn_with};

#[derive(Default)]
struct Device {
    gate: Gate,
    memory: Cell<Memory>,
    reported: AtomicBool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Memory {
    #[default]
    InPlace,
    Moving,
}

impl Device {
    fn launch(&self) {
        if let Some(pass) = self.gate.try_enter()
            && !pass.is_tracked()
        {
            assert_eq!(self.memory.get(), Memory::InPlace);
        }
    }

    fn move_out_and_back(&self) {
        self.memory.set(Memory::Moving);
        self.memory.set(Memory::InPlace);
    }

    fn move_while_halted(&self) {
        if self.gate.halt() {
            if self.gate.is_empty() {
                self.move_out_and_back();
            }
            self.gate.resume();
        }
    }
}

#[test]
fn no_untracked_launch_overlaps_paging() {
    explore(3, || {
        let device = Arc::new(Device::default());
        let launchers = [(); 2].map(|()| spawn_with(&device, Device::launch));
        device.gate.begin_paging();
        if device.gate.untracked_have_left() {
            device.move_out_and_back();
            device.gate.propose_end();
            device.gate.end_paging(None, false);
        }
        for launcher in launchers {
            launcher.join().unwrap();
        }
        assert!(device.gate.is_empty());
    });
}

#[test]
fn paging_does_not_end_under_another_threads_pass() {
    explore(3, || {
        let device = Arc::new(Device::default());
        device.gate.begin_paging();
        let launcher = spawn_with(&device, |device| {
            let pass = device.gate.try_enter().unwrap();
            assert_eq!(device.gate.is_paging(), pass.is_tracked());
        });
        device.gate.propose_end();
        let own = device.gate.try_enter().unwrap();
        while !device.gate.end_paging(Some(&own), false) {
            thread::yield_now();
        }
        launcher.join().unwrap();
    });
}

#[test]
fn a_report_reaches_the_pager_by_one_way_or_the_other() {
    explore(3, || {
        let device = Arc::new(Device::default());
        let reporter = spawn_with(&device, |device| {
            device.reported.store(true, Relaxed);
            device.gate.mode_after_report() == Mode::Paging
        });
        device.gate.begin_paging();
        let found_by_pager = device.reported.load(Relaxed);
        assert!(reporter.join().unwrap() || found_by_pager);
    });
}

#[test]
fn paging_does_not_end_behind_a_report_that_was_sent() {
    explore(3, || {
        let device = Arc::new(Device::default());
        device.gate.begin_paging();
        let reporter = spawn_with(&device, |device| {
            device.reported.store(true, Relaxed);
            device.gate.mode_after_report() != Mode::Paging
        });
        device.gate.propose_end();
        let found_by_engine = device.reported.load(Relaxed);
        assert!(reporter.join().unwrap() || found_by_engine);
    });
}

#[test]
fn a_tracked_launch_sees_what_was_made_ready_for_paging() {
    explore(3, || {
        let device = Arc::new(Device::default());
        let launcher = spawn_with(&device, |device| {
            if device
                .gate
                .try_enter()
                .is_some_and(|pass| pass.is_tracked())
            {
                assert!(device.reported.load(Relaxed));
            }
        });
        device.reported.store(true, Relaxed);
        device.gate.begin_paging();
        launcher.join().unwrap();
    });
}

#[test]
fn a_reporter_that_finds_paging_over_sees_its_result() {
    explore(3, || {
        let device = Arc::new(Device::default());
        device.gate.begin_paging();
        let pager = spawn_with(&device, |device| {
            // The engines change after the proposal, so its fence does not cover that.
            device.gate.propose_end();
            device.move_out_and_back();
            assert!(device.gate.end_paging(None, false));
        });
        if device.gate.mode_after_report() == Mode::Fitting {
            assert_eq!(device.memory.get(), Memory::InPlace);
        }
        pager.join().unwrap();
    });
}

#[test]
fn a_halt_excludes_launches_and_other_halts() {
    explore(3, || {
        let device = Arc::new(Device::default());
        let launcher = spawn_with(&device, Device::launch);
        let rival = spawn_with(&device, Device::move_while_halted);
        device.move_while_halted();
        launcher.join().unwrap();
        rival.join().unwrap();
        assert!(device.gate.try_enter().is_some());
    });
}

#[test]
fn a_halt_sees_the_changes_of_the_one_before() {
    fn move_if_halted(device: &Device) {
        if device.gate.halt() {
            device.move_out_and_back();
            device.gate.resume();
        }
    }
    explore(3, || {
        let device = Arc::new(Device::default());
        let rival = spawn_with(&device, move_if_halted);
        move_if_halted(&device);
        rival.join().unwrap();
        assert_eq!(device.memory.get(), Memory::InPlace);
    });
}
