//! Fills in page.html. The template escapes every value but the charts, which hold no trace text.

use std::cmp::Reverse;
use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};
use ulms_settings::Size;

use super::chart::Chart;
use super::profile::{Bin, Cost, Profile};
use super::sweep::{ACCEPTABLE_SLOWDOWN, Sweep, typical_step};
use crate::simulate::{Outcome, Speeds};

const ROWS: usize = 12;
const GIB: f64 = (1u64 << 30) as f64;

pub fn render(trace: &Path, speeds: Speeds, sweep: &Sweep, profile: &Profile) -> Result<String> {
    let has_steps = sweep.chosen().step_seconds != [sweep.chosen().total_seconds];
    let span = if has_steps {
        "median step"
    } else {
        "whole trace"
    };
    let values = json!({
        "trace": trace.file_name().unwrap_or_default().to_string_lossy(),
        "link_in": speeds.link_in,
        "link_out": speeds.link_out,
        "span": span,
        "peak": Size(sweep.peak).to_string(),
        "acceptable": format!("{:.0}%", (ACCEPTABLE_SLOWDOWN - 1.0) * 100.0),
        "suggested": budget_row(sweep, sweep.suggested()),
        "chosen": budget_row(sweep, sweep.chosen()),
        "budgets": Value::from_iter(sweep.outcomes.iter().map(|outcome| budget_row(sweep, outcome))),
        "budget_chart": budget_chart(sweep, span).render()?,
        "time_charts": time_charts(profile).iter().map(Chart::render).collect::<Result<Value>>()?,
        "kernels": costliest(profile.by_work.iter().map(|(&work, &cost)| {
            (work, cost, json!({"name": profile.names.of(work)}))
        })),
        "blocks": costliest(profile.by_block.iter().map(|(&block @ (address, bytes), &(cost, work))| {
            let (address, size) = (format!("{address:x}"), Size(bytes).to_string());
            (block, cost, json!({"address": address, "size": size, "name": profile.names.of(work)}))
        })),
    });
    Ok(minijinja::Environment::new().render_named_str(
        "page.html",
        include_str!("page.html"),
        minijinja::value::Serde(values),
    )?)
}

fn duration(seconds: f64) -> String {
    match seconds {
        ..1e-4 if seconds > 0.0 => format!("{:.1} µs", seconds * 1e6),
        ..10.0 => format!("{:.1} ms", seconds * 1e3),
        _ => format!("{seconds:.1} s"),
    }
}

fn budget_row(sweep: &Sweep, outcome: &Outcome) -> Value {
    json!({
        "budget": Size(outcome.gpu_memory).to_string(),
        "suggested": outcome.gpu_memory == sweep.suggested().gpu_memory,
        "time": duration(typical_step(outcome)),
        "slowdown": format!("{:.2}", sweep.slowdown(outcome)),
        "stalled": format!("{:.0}%", 100.0 * outcome.stall_seconds / outcome.total_seconds),
        "inward": Size(outcome.bytes_in).to_string(),
        "outward": Size(outcome.bytes_out).to_string(),
        "host": Size(outcome.peak_host_bytes).to_string(),
    })
}

/// The rows that stalled longest, then those that ran longest. The key settles ties.
fn costliest<Key: Ord + Copy>(rows: impl Iterator<Item = (Key, Cost, Value)>) -> Value {
    let mut rows = Vec::from_iter(rows);
    rows.sort_unstable_by_key(|&(key, cost, _)| (Reverse((cost.stalled, cost.running)), key));
    let with_cost = |(_, cost, mut row): (Key, Cost, Value)| {
        row["count"] = cost.count.into();
        row["running"] = duration(cost.running as f64 / 1e9).into();
        row["stalled"] = duration(cost.stalled as f64 / 1e9).into();
        row
    };
    rows.into_iter().take(ROWS).map(with_cost).collect()
}

fn budget_chart<'a>(sweep: &Sweep, span: &'a str) -> Chart<'a> {
    let point = |outcome: &Outcome| (outcome.gpu_memory as f64 / GIB, typical_step(outcome) * 1e3);
    Chart {
        x_label: "budget, GiB",
        y_label: "ms",
        lines: vec![(span, sweep.outcomes.iter().map(point).collect())],
        mark: Some(("suggested budget", point(sweep.suggested()))),
    }
}

fn time_charts(profile: &Profile) -> [Chart<'static>; 3] {
    let chart = |y_label, lines: [_; 2]| Chart {
        x_label: "seconds",
        y_label,
        lines: lines.into(),
        mark: None,
    };
    let memory =
        |side: usize| profile.over_time(profile.memory().map(|bytes| bytes[side] as f64 / GIB));
    let line = |value: fn(&Bin) -> f64| profile.over_time(profile.bins.iter().map(value));
    [
        chart(
            "GiB",
            [("device memory", memory(0)), ("host memory", memory(1))],
        ),
        chart(
            "% of the time",
            [
                ("kernels running", line(|bin| 100.0 * bin.running)),
                ("waiting for pages", line(|bin| 100.0 * bin.stalled)),
            ],
        ),
        chart(
            "GB/s",
            [
                ("copies in", line(|bin| bin.inward)),
                ("copies out", line(|bin| bin.outward)),
            ],
        ),
    ]
}
