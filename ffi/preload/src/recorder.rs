//! Writing the trace that `ULMS_TRACE` asks for.
//!
//! Records are in the order of the host's calls, but a GPU time is known only later, so they queue
//! here until the events around their work have passed.

use std::collections::{BTreeSet, VecDeque};
use std::fs::File;
use std::io::{BufWriter, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

use cuda_sys_shim::cuda::*;
use rustc_hash::FxHashMap;
use ulms_core::epoch::enter;
use ulms_core::trace::{HEADER, Record};

use crate::blocks::TRACKER;
use crate::driver::{Context, Event, EventPool, RelaxedCapture, Result, Stream, output};
use crate::runtime::{self, lock};
use crate::signals::Quiet;
use crate::work::{Source, Transfer, Work};

/// Past this many queued records, the oldest is written without its time.
const MOST_QUEUED: usize = 1 << 18;
/// What the two events add to the time between them, on an H100.
const EVENT_NANOS: u64 = 2500;
/// How long the end of a process or a context waits for times.
const PATIENCE: Duration = Duration::from_secs(5);

/// Relaxed: it is set inside `cuInit`, which comes before every call that is recorded.
static IS_ON: AtomicBool = AtomicBool::new(false);
static RECORDER: LazyLock<Mutex<Recorder>> = LazyLock::new(Mutex::default);

#[derive(Default)]
struct Recorder {
    /// Opened for the first record, so that a launcher does not empty the trace of its job.
    file: Option<BufWriter<Quiet<File>>>,
    queue: VecDeque<Queued>,
    streams: FxHashMap<Stream, u64>,
    /// Those with work since the host last waited for the whole device.
    busy_streams: BTreeSet<u64>,
    kernels: FxHashMap<u64, u64>,
    events: EventPool,
    /// When a call of [`in_driver`] last returned, unless one has begun since.
    resumed_at: Option<Instant>,
}

struct Queued {
    timer: Option<Timer>,
    /// Gives the lines, from the nanoseconds.
    lines: Box<dyn FnOnce(u64) -> String + Send>,
}

struct Timer {
    context: Context,
    events: [Event; 2],
}

pub fn start() {
    if runtime::settings().trace.is_some() {
        IS_ON.store(true, Relaxed);
        runtime::before_driver_exits(wait_for_times);
    }
}

#[inline]
pub fn is_on() -> bool {
    IS_ON.load(Relaxed)
}

#[inline]
pub fn write(record: Record<'_>) {
    #[cold]
    fn write_aside(record: Record<'_>) {
        let (began, mut recorder) = (Instant::now(), lock(&RECORDER));
        recorder.push_record(record);
        // The program would not have spent this time.
        recorder.resumed_at = recorder.resumed_at.map(|then| then + began.elapsed());
    }
    if is_on() {
        write_aside(record);
    }
}

/// Runs a call that may wait for the GPU. The time between such calls is the host's own work.
#[inline]
pub fn in_driver<T>(call: impl FnOnce() -> T) -> T {
    if is_on() {
        lock(&RECORDER).push_host_time();
    }
    let result = call();
    if is_on() {
        lock(&RECORDER).resumed_at = Some(Instant::now());
    }
    result
}

pub fn write_sync(stream: Stream) {
    if is_on() {
        let mut recorder = lock(&RECORDER);
        let stream = recorder.number_of(stream);
        recorder.push_record(Record::Sync { stream });
    }
}

pub fn write_sync_of_all() {
    if is_on() {
        let mut recorder = lock(&RECORDER);
        let unsynchronized = std::mem::take(&mut recorder.busy_streams);
        unsynchronized
            .into_iter()
            .for_each(|stream| recorder.push_record(Record::Sync { stream }));
    }
}

/// Makes the call between two events, and records its work.
pub fn time(stream: Stream, work: &Work, call: &dyn Fn() -> CUresult) -> CUresult {
    if !is_on() {
        return call();
    }
    let timer = Timer::start(stream);
    let status = call();
    let timer = timer
        .ok()
        .filter(|timer| timer.events[1].record(stream).is_ok());
    let mut recorder = lock(&RECORDER);
    let lines = if status == CUDA_SUCCESS {
        recorder.describe(stream, work)
    } else {
        Box::new(|_| String::new())
    };
    recorder.push(Queued { timer, lines });
    status
}

/// Collects the times of queued work while its events still exist.
pub extern "C" fn wait_for_times() {
    runtime::guard((), || {
        let began = Instant::now();
        while is_on() && !runtime::is_forked() {
            let mut recorder = lock(&RECORDER);
            recorder.write_queued(if began.elapsed() < PATIENCE {
                MOST_QUEUED
            } else {
                0
            });
            if recorder.queue.is_empty() {
                return;
            }
            drop(recorder);
            std::thread::sleep(Duration::from_millis(1));
        }
    });
}

pub fn forget_context(context: Context) {
    lock(&RECORDER).events.forget(context);
}

/// The driver may be gone by now, so what is still queued gets no time.
pub fn finish() {
    let mut recorder = lock(&RECORDER);
    while let Some(queued) = recorder.queue.pop_front() {
        recorder.append(&(queued.lines)(0));
    }
    if let Some(Err(error)) = recorder.file.as_mut().map(Write::flush) {
        give_up(&error);
    }
}

fn give_up(error: &std::io::Error) {
    if IS_ON.swap(false, Relaxed) {
        log!(Error, "cannot write the trace, so it ends here: {error}");
    }
}

impl Timer {
    fn start(stream: Stream) -> Result<Self> {
        let context = stream.context()?;
        let take = || lock(&RECORDER).events.take(context, CU_EVENT_DEFAULT);
        let events = [take()?, take()?];
        events[0].record(stream)?;
        Ok(Self { context, events })
    }

    /// `None` while the work runs.
    fn nanoseconds(&self) -> Option<u64> {
        let [start, end] = self.events;
        let _relaxed = RelaxedCapture::begin();
        if end.has_passed() == Ok(false) {
            return None;
        }
        // SAFETY: `output` supplies the only pointer.
        let milliseconds = output(|elapsed| unsafe { cuEventElapsedTime(elapsed, start.0, end.0) });
        let nanos = (f64::from(milliseconds.unwrap_or(0.0)) * 1e6) as u64;
        Some(nanos.saturating_sub(EVENT_NANOS))
    }
}

impl Recorder {
    fn number_of(&mut self, stream: Stream) -> u64 {
        let next = self.streams.len() as u64;
        *self.streams.entry(stream).or_insert(next)
    }

    fn describe(&mut self, stream: Stream, work: &Work) -> Box<dyn FnOnce(u64) -> String + Send> {
        let stream = self.number_of(stream);
        self.busy_streams.insert(stream);
        let mut addresses: Vec<u64> = match work {
            Work::Launch(launch) => launch.words.iter().map(|word| word.address).collect(),
            Work::Graph(graph) => graph.nodes.all_addresses().collect(),
            Work::Unbounded => Vec::new(),
            Work::Transfers(transfers) => {
                let transfers: Vec<_> = transfers.iter().map(Copied::from).collect();
                return Box::new(move |nanos| {
                    let each = nanos / transfers.len().max(1) as u64;
                    transfers
                        .iter()
                        .map(|transfer| format!("{}\n", transfer.record(stream, each)))
                        .collect()
                });
            }
        };
        addresses.retain(|&address| is_allocated(address));
        let next = self.kernels.len() as u64;
        let id = *self.kernels.entry(work.kind()).or_insert(next);
        if id == next {
            self.push_record(Record::Name {
                id,
                text: work.name(),
            });
        }
        Box::new(move |nanos| {
            format!(
                "{}\n",
                Record::Launch {
                    id,
                    stream,
                    nanos,
                    addresses: &addresses
                }
            )
        })
    }

    fn push_host_time(&mut self) {
        if let Some(then) = self.resumed_at.take() {
            self.push_record(Record::Host {
                nanos: then.elapsed().as_nanos() as u64,
            });
        }
    }

    fn push_record(&mut self, record: Record<'_>) {
        let line = format!("{record}\n");
        self.push(Queued {
            timer: None,
            lines: Box::new(|_| line),
        });
    }

    fn push(&mut self, queued: Queued) {
        let is_timed = queued.timer.is_some();
        self.queue.push_back(queued);
        // Asking the driver once for each piece of work is enough to keep up.
        if is_timed || self.queue.len() == 1 || self.queue.len() > MOST_QUEUED {
            self.write_queued(MOST_QUEUED);
        }
    }

    /// Writes the records whose times are known, and as many more as leaves `most` queued.
    fn write_queued(&mut self, most: usize) {
        while let Some(queued) = self.queue.pop_front() {
            let nanos = queued.timer.as_ref().map_or(Some(0), Timer::nanoseconds);
            if nanos.is_none() && self.queue.len() < most {
                return self.queue.push_front(queued);
            }
            if let Some(Timer { context, events }) = queued.timer {
                events
                    .into_iter()
                    .for_each(|event| self.events.give_back(context, event));
            }
            self.append(&(queued.lines)(nanos.unwrap_or(0)));
        }
    }

    fn append(&mut self, lines: &str) {
        let Some(pattern) = runtime::settings().trace.as_ref().filter(|_| is_on()) else {
            return;
        };
        let written = match &mut self.file {
            Some(file) => file.write_all(lines.as_bytes()),
            None => File::create(ulms_settings::expand_path(pattern)).and_then(|file| {
                write!(
                    self.file.insert(BufWriter::new(Quiet(file))),
                    "{HEADER}\n{lines}"
                )
            }),
        };
        if let Err(error) = written {
            give_up(&error);
        }
    }
}

fn is_allocated(address: u64) -> bool {
    TRACKER.allocation_at(address, &enter()).is_some()
}

/// A transfer as the trace has it, with 0 for host memory.
struct Copied {
    bytes: u64,
    destination: u64,
    source: Option<u64>,
}

impl From<&Transfer> for Copied {
    fn from(transfer: &Transfer) -> Self {
        let on_device = |address| if is_allocated(address) { address } else { 0 };
        let source = match &transfer.from {
            Source::Memory(from) => Some(on_device(from.start)),
            Source::Unknown => Some(0),
            Source::Pattern => None,
        };
        // Rows with gaps span different lengths on the two sides; the device's side is what pages.
        let mut ranges = transfer.ranges().filter(|range| is_allocated(range.start));
        let range = ranges.next().unwrap_or(&transfer.to);
        Self {
            bytes: range.end - range.start,
            destination: on_device(transfer.to.start),
            source,
        }
    }
}

impl Copied {
    fn record(&self, stream: u64, nanos: u64) -> Record<'static> {
        let Self {
            bytes,
            destination,
            source,
        } = *self;
        match source {
            Some(source) => Record::Copy {
                stream,
                nanos,
                bytes,
                destination,
                source,
            },
            None => Record::Fill {
                stream,
                nanos,
                bytes,
                destination,
            },
        }
    }
}
