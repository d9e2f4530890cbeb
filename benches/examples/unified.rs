//! Page faults with the unified engine and with managed memory alone, on the simulated driver.
//!
//! `cargo run --release -p ulms-benches --example unified -- TRACE...`

use std::error::Error;
use std::process::Command;

use ulms_c_tests::unified::Replay;

const TARGET_PERCENT: f64 = 95.0;

fn main() -> Result<(), Box<dyn Error>> {
    let paths: Vec<_> = std::env::args().skip(1).collect();
    if paths.is_empty() {
        return Err("usage: unified TRACE...".into());
    }
    for path in paths {
        let text = Command::new("gzip").args(["-dcf", "--", &path]).output()?;
        if !text.status.success() {
            return Err(String::from_utf8_lossy(&text.stderr).into());
        }
        let replay = Replay::of(&String::from_utf8_lossy(&text.stdout));
        let runs = replay
            .map_err(|cause| format!("{path}: {cause}"))?
            .run_at_half_its_peak();
        let [alone, ours] = runs.each_ref().map(|run| run.counter("managed_faults"));
        let [moved_alone, moved] = runs.each_ref().map(|run| {
            (run.counter("managed_bytes_in") + run.counter("managed_bytes_out")) as f64
                / f64::from(1 << 30)
        });
        let avoided = 100.0 - 100.0 * ours as f64 / alone as f64;
        let outcome = if avoided >= TARGET_PERCENT {
            "met"
        } else {
            "MISSED"
        };
        println!(
            "{path} (simulated): {alone} faults alone, {ours} with ulms, {avoided:.2}% avoided, \
             target {TARGET_PERCENT}% {outcome}; moved {moved_alone:.0} GiB alone, {moved:.0} with ulms"
        );
    }
    Ok(())
}
