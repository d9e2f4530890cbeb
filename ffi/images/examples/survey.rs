//! Lists the variables in every fatbin of some shared libraries, and times that.
//!
//! `cargo run --release -p ulms-images --example survey -- 90 libtorch_cuda.so`

use std::collections::BTreeMap;
use std::error::Error;
use std::time::Instant;
use std::{env, fs};

use memchr::memmem;
use ulms_images::variable_names;

/// A fatbin's magic number, version and header length. Libraries keep some of their fatbins
/// outside the `.nv_fatbin` section, so the whole file is searched.
const FATBIN_START: &[u8] = b"\x50\xed\x55\xba\x01\0\x10\0";

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = env::args().skip(1);
    let architecture = arguments
        .next()
        .ok_or("usage: survey ARCHITECTURE LIBRARY...")?
        .parse()?;
    for path in arguments {
        println!("{path}");
        survey(&fs::read(&path)?, architecture);
    }
    Ok(())
}

fn survey(library: &[u8], architecture: u32) {
    let (mut milliseconds, mut counts) = (Vec::new(), Vec::new());
    let mut errors = BTreeMap::new();
    for start in memmem::find_iter(library, FATBIN_START) {
        let started = Instant::now();
        match variable_names(&library[start..], architecture) {
            Ok(names) => {
                milliseconds.push(started.elapsed().as_secs_f64() * 1e3);
                counts.push(names.len() as f64);
            }
            Err(error) => *errors.entry(error.to_string()).or_insert(0) += 1,
        }
    }
    let with_variables = counts.iter().filter(|&&count| count > 0.0).count();
    println!(
        "  {} modules read, {with_variables} with variables",
        counts.len()
    );
    summarise("variables", counts);
    summarise("milliseconds", milliseconds);
    for (error, count) in errors {
        println!("  {count} times: {error}");
    }
}

fn summarise(unit: &str, mut values: Vec<f64>) {
    values.sort_by(f64::total_cmp);
    if let Some(most) = values.last() {
        let (median, total) = (values[values.len() / 2], values.iter().sum::<f64>());
        println!("  {unit}: median {median:.2}, most {most:.2}, total {total:.0}");
    }
}
