//! Times, as the page shows them.

/// The unit that suits a time, and how many of it make a second.
pub fn time_unit(seconds: f64) -> (&'static str, f64) {
    match seconds {
        ..1e-4 if seconds > 0.0 => ("µs", 1e6),
        ..10.0 => ("ms", 1e3),
        _ => ("s", 1.0),
    }
}

pub fn duration(seconds: f64) -> String {
    let (unit, per_second) = time_unit(seconds);
    format!("{:.1} {unit}", seconds * per_second)
}
