//! Sets `ulms simulate` beside a pager that knows the future, at 4/5, 2/3 and 1/2 of each trace's
//! tensor peak. Both figures are simulated: the mean of the third to fifth steps.
//!
//! The oracle has 4 MiB pages, evicts the page whose next use is furthest away, never copies a dead
//! page, starts each copy as early as it can, and pays nothing for mapping. Allocations of up to
//! 2 MiB stay on the device, outside its budget.

#[path = "../../src/simulate/steps.rs"]
mod steps;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::error::Error;
use std::io::Read;
use std::ops::Range;
use std::process::Command;

use ulms_core::arena::is_decoy;
use ulms_core::trace::Record;

const PAGE: u64 = 4 << 20;
const SMALL_ALLOCATION: u64 = 2 << 20;
/// Bytes a nanosecond: in, out, and each way when both run.
const SPEEDS: [f64; 2] = [43.0, 48.0];
const SHARED_SPEED: f64 = 29.0;

#[derive(Default)]
struct Operation {
    nanos: f64,
    /// Pages whose last tensor was dropped just before it.
    emptied: Vec<u64>,
    pages: Vec<u64>,
}

#[derive(Default)]
struct Job {
    operations: Vec<Operation>,
    /// The number of operations before each step boundary.
    steps: Vec<usize>,
    peak: u64,
}

fn pages_of(start: u64, bytes: u64) -> Range<u64> {
    start / PAGE..(start + bytes).div_ceil(PAGE)
}

fn containing(blocks: &BTreeMap<u64, u64>, address: u64) -> Option<(u64, u64)> {
    let (&start, &bytes) = blocks.range(..=address).next_back()?;
    (address < start + bytes).then_some((start, bytes))
}

fn load(path: &str) -> Result<Job, Box<dyn Error>> {
    let (file, mut text) = (std::fs::read(path)?, String::new());
    if path.ends_with(".gz") {
        flate2::read::MultiGzDecoder::new(&file[..]).read_to_string(&mut text)?;
    } else {
        text = String::from_utf8(file)?;
    }
    let has_tensors = text.contains("\ntensor ");
    let (mut job, mut next, mut scratch) = (Job::default(), Operation::default(), Vec::new());
    let (mut allocations, mut blocks, mut live) = (BTreeMap::new(), BTreeMap::new(), 0);
    let mut users: HashMap<u64, u32> = HashMap::new();
    let mut search = steps::Search::default();
    for line in text.lines().skip(1) {
        _ = Record::parse(line, &mut scratch)?.map(|record| search.note(record));
    }
    let mut marker = search.finish().filter(|_| !text.contains("\nstep"));
    job.steps.extend(marker.is_some().then_some(0));
    for line in text.lines().skip(1) {
        let Some(mut record) = Record::parse(line, &mut scratch)? else {
            continue;
        };
        if marker
            .as_mut()
            .is_some_and(|marker| marker.ends_step(record))
        {
            job.steps.push(job.operations.len() + 1);
        }
        match record {
            Record::Alloc { address, bytes } => {
                allocations.insert(address, bytes);
                record = if has_tensors {
                    record
                } else {
                    Record::Tensor { address, bytes }
                };
            }
            Record::Free { address } => {
                allocations.remove(&address);
                record = Record::Drop { address };
            }
            _ => {}
        }
        let (nanos, addresses) = match record {
            Record::Launch {
                nanos, addresses, ..
            } => (nanos, addresses.to_vec()),
            Record::Copy {
                nanos,
                destination,
                source,
                ..
            } => (nanos, vec![destination, source]),
            Record::Fill {
                nanos, destination, ..
            } => (nanos, vec![destination]),
            Record::Tensor { address, bytes } => {
                blocks.insert(address, bytes);
                live += bytes;
                job.peak = job.peak.max(live);
                pages_of(address, bytes).for_each(|page| *users.entry(page).or_default() += 1);
                continue;
            }
            Record::Drop { address } => {
                let bytes = blocks.remove(&address).unwrap_or(0);
                live -= bytes;
                for page in pages_of(address, bytes).filter(|_| bytes > 0) {
                    let count = users
                        .entry(page)
                        .and_modify(|count| *count -= 1)
                        .or_default();
                    next.emptied.extend((*count == 0).then_some(page));
                }
                continue;
            }
            other => {
                job.steps
                    .extend((other == Record::Step).then_some(job.operations.len()));
                continue;
            }
        };
        let is_paged = |&address: &u64| {
            containing(&allocations, address).is_some_and(|(_, bytes)| bytes > SMALL_ALLOCATION)
        };
        let touched = addresses
            .into_iter()
            .filter(is_paged)
            .filter_map(|address| {
                let allocation = containing(&allocations, address)?;
                containing(&blocks, address)
                    .filter(|&(start, _)| start == address || !is_decoy(address, allocation.1))
            });
        let pages: BTreeSet<_> = touched
            .flat_map(|(start, bytes)| pages_of(start, bytes))
            .collect();
        (next.nanos, next.pages) = (nanos as f64, pages.into_iter().collect());
        job.operations.push(std::mem::take(&mut next));
    }
    Ok(job)
}

/// The work of the link's two directions and of the GPU, each done in order. A task has a size,
/// and may start when each queue has finished as many tasks as it names.
type Queues = [Vec<(f64, [usize; 3])>; 3];
const IN: usize = 0;
const OUT: usize = 1;
const GPU: usize = 2;

fn schedule(job: &Job, frames: usize) -> Queues {
    let mut uses: HashMap<u64, VecDeque<usize>> = HashMap::new();
    for (index, operation) in job.operations.iter().enumerate() {
        operation
            .pages
            .iter()
            .for_each(|&page| uses.entry(page).or_default().push_back(index));
    }
    let mut queues = Queues::default();
    let mut free = VecDeque::from(vec![[0; 3]; frames]);
    // Resident pages by next use, with their last use; and evicted ones, with their copy's number.
    let mut resident: BTreeMap<(usize, u64), usize> = BTreeMap::new();
    let mut evicted: HashMap<u64, usize> = HashMap::new();
    let key = |uses: &HashMap<u64, VecDeque<usize>>, page| {
        (
            uses.get(&page)
                .and_then(VecDeque::front)
                .copied()
                .unwrap_or(usize::MAX),
            page,
        )
    };
    for (index, operation) in job.operations.iter().enumerate() {
        for &page in &operation.emptied {
            evicted.remove(&page);
            free.extend(
                resident
                    .remove(&key(&uses, page))
                    .map(|last_use| [0, 0, last_use]),
            );
        }
        let missing: Vec<_> = operation
            .pages
            .iter()
            .filter(|&&page| resident.remove(&(index, page)).is_none())
            .collect();
        let mut needs = [0; 3];
        for page in missing {
            let frame = free.pop_front().or_else(|| {
                let ((_, victim), last_use) = resident.pop_last()?;
                queues[OUT].push((PAGE as f64, [0, 0, last_use]));
                evicted.insert(victim, queues[OUT].len());
                Some([0, queues[OUT].len(), 0])
            });
            let frame = frame.expect("each operation fits in the budget");
            needs[OUT] = needs[OUT].max(frame[OUT]);
            if let Some(copy) = evicted.remove(page) {
                queues[IN].push((PAGE as f64, [0, frame[OUT].max(copy), frame[GPU]]));
                needs[IN] = queues[IN].len();
            }
        }
        queues[GPU].push((operation.nanos, needs));
        for &page in &operation.pages {
            uses.entry(page).or_default().pop_front();
            resident.insert(key(&uses, page), index + 1);
        }
    }
    queues
}

/// When each number of operations has been done.
fn play(queues: &Queues) -> Vec<f64> {
    let (mut done, mut progress, mut now, mut ends) = ([0; 3], [0.0; 3], 0.0, vec![0.0]);
    loop {
        let running = [IN, OUT, GPU].map(|queue| {
            let task = queues[queue].get(done[queue]);
            task.filter(|(_, needs)| needs.iter().zip(done).all(|(&need, done)| need <= done))
        });
        let both = running[IN].and(running[OUT]).is_some();
        let speed = |queue| {
            if queue == GPU {
                1.0
            } else if both {
                SHARED_SPEED
            } else {
                SPEEDS[queue]
            }
        };
        let left = (0..3).filter_map(|queue| {
            Some(((running[queue]?.0 - progress[queue]) / speed(queue), queue))
        });
        let Some((time, first)) = left.min_by(|a, b| a.0.total_cmp(&b.0)) else {
            return ends;
        };
        (0..3)
            .filter(|&queue| running[queue].is_some())
            .for_each(|queue| progress[queue] += time * speed(queue));
        now += time;
        (done[first], progress[first]) = (done[first] + 1, 0.0);
        ends.extend((first == GPU).then_some(now));
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let (ulms, traces) = arguments
        .split_first()
        .ok_or("usage: oracle PATH_TO_ULMS TRACE...")?;
    for trace in traces {
        let job = load(trace)?;
        let (Some(&third), Some(&sixth)) = (job.steps.get(2), job.steps.get(5)) else {
            return Err(format!("{trace} has fewer than five steps").into());
        };
        let alone: f64 = job.operations[third..sixth]
            .iter()
            .map(|operation| operation.nanos / 3e6)
            .sum();
        println!(
            "{trace}: tensor peak {} MiB, GPU time {alone:.0} ms",
            job.peak >> 20
        );
        for (numerator, denominator) in [(4, 5), (2, 3), (1, 2)] {
            let budget = job.peak * numerator / denominator;
            let ends = play(&schedule(&job, (budget / PAGE) as usize));
            let oracle = (ends[sixth] - ends[third]) / 3e6;
            let output = Command::new(ulms)
                .args([
                    "simulate",
                    trace,
                    "--json",
                    "--no-packing",
                    "--gpu-memory",
                    &format!("{budget}B"),
                ])
                .output()?;
            let result: serde_json::Value = serde_json::from_slice(&output.stdout)
                .map_err(|_| String::from_utf8_lossy(&output.stderr).into_owned())?;
            let ours = (2..5)
                .filter_map(|step| result["step_seconds"][step].as_f64())
                .sum::<f64>()
                * 1e3
                / 3.0;
            println!(
                "  {numerator}/{denominator}: ulms {ours:.0} ms, oracle {oracle:.0} ms, ratio {:.2}",
                ours / oracle
            );
        }
    }
    Ok(())
}
