//! Samples of the program's data, which tell how well it packs and whether it changes.
//!
//! A sample is copied to pinned memory in the program's own stream, right behind a launch that had
//! its block. So it needs no wait, lies outside the launch's time, and finds its page still in place.

use std::hash::{DefaultHasher, Hasher};
use std::ops::Range;

use cuda_sys_shim::cuda::*;
use rustc_hash::FxHashMap;
use ulms_core::epoch::enter;
use ulms_core::packing::estimate;
use ulms_core::sampling::Sampling;
use ulms_core::trace::{Record, SAMPLE_BYTES};

use crate::blocks::TRACKER;
use crate::driver::{Context, Result, Stream, output};

/// Room for thousands of samples under way. It serves to time the link first.
pub const BUFFER_BYTES: u64 = 16 << 20;

/// What the paged engine does for a recording.
pub struct Probe {
    /// MB/s in, out, and each way at once, through a buffer of [`BUFFER_BYTES`]. That must be pinned
    /// in the context, which must be current, and have no other use meanwhile. After
    /// `CUDA_ERROR_NOT_READY` copies may still be under way, and it may have none ever again.
    pub link_speeds: unsafe fn(Context, u64) -> Result<[u64; 3]>,
    /// Whether a page is mapped from a frame of the device.
    pub is_on_card: fn(u64, CUdevice) -> bool,
}

/// Takes samples in one context, whose end frees its memory.
pub struct Sampler {
    pub context: Context,
    device: CUdevice,
    sampling: Sampling,
    /// Pinned places for one sample each.
    free: Vec<u64>,
    /// For each of the others: the address of its sample, and its stream once the copy is queued. The
    /// launch's word may have been a stale one, so the program may free that memory without waiting.
    under_way: FxHashMap<u64, (u64, Option<Stream>)>,
}

pub struct Sample {
    block: Range<u64>,
    device: CUdevice,
    from: u64,
    to: u64,
}

impl Sampler {
    /// Also times the link, so the program should have no work queued. `context` must be current.
    pub fn start(context: Context, probe: &Probe) -> Result<(Self, Option<Record<'static>>)> {
        // SAFETY: `output` supplies the only pointer.
        let buffer = output(|it| unsafe { cuMemHostAlloc(it, BUFFER_BYTES as usize, 0) })? as u64;
        // SAFETY: the memory is new and that long, and is left alone if copies may still use it.
        let megabytes = match unsafe { (probe.link_speeds)(context, buffer) } {
            Err(CUDA_ERROR_NOT_READY) => return Err(CUDA_ERROR_NOT_READY),
            speeds => speeds.ok(),
        };
        let sampler = Self {
            context,
            device: context.device()?,
            sampling: Sampling::default(),
            free: Vec::from_iter((buffer..buffer + BUFFER_BYTES).step_by(SAMPLE_BYTES as usize)),
            under_way: FxHashMap::default(),
        };
        Ok((
            sampler,
            megabytes.map(|megabytes| Record::Link { megabytes }),
        ))
    }

    pub fn note(&mut self, record: Record<'_>) {
        if let Record::Alloc { address, .. }
        | Record::Free { address }
        | Record::Tensor { address, .. }
        | Record::Drop { address } = record
        {
            self.sampling.forget(address);
        }
    }

    /// The samples that are due after a launch with these addresses. Each must come to [`Self::end`].
    pub fn begin(
        &mut self,
        addresses: impl Iterator<Item = u64>,
        allocated_bytes: u64,
    ) -> Vec<Sample> {
        let guard = &enter();
        let begin = |address| {
            let block = TRACKER
                .resolve(address, guard)
                .filter(|it| it.is_in_use())?;
            let from = self
                .sampling
                .note_use(address, &block.range, allocated_bytes)?;
            let (block, to) = (block.range, self.free.pop()?);
            self.under_way.insert(to, (from, None));
            let device = self.device;
            Some(Sample {
                block,
                device,
                from,
                to,
            })
        };
        addresses.filter_map(begin).collect()
    }

    pub fn note_queued(&mut self, sample: &Sample, stream: Stream) {
        // That handle is another stream in each thread.
        let stream = Some(stream).filter(|&it| it != Stream::PER_THREAD);
        self.under_way.insert(sample.to, (sample.from, stream));
    }

    /// A free in the order of `stream` comes after the samples that are queued there.
    pub fn note_free_in(&mut self, stream: Stream, range: &Range<u64>) {
        (self.under_way).retain(|_, (from, own)| !(range.contains(from) && *own == Some(stream)));
    }

    pub fn is_reading(&self, range: &Range<u64>) -> bool {
        self.under_way.values().any(|(it, _)| range.contains(it))
    }

    /// Gives its record, if there is one. The place of a copy that may be running is not used again.
    pub fn end(
        &mut self,
        sample: Sample,
        is_queued: bool,
        has_ended: bool,
    ) -> Option<Record<'static>> {
        let Sample { block, to, .. } = sample;
        self.under_way.remove(&to);
        self.free.extend((has_ended || !is_queued).then_some(to));
        if !(is_queued && has_ended) {
            return None;
        }
        // SAFETY: the place is this sampler's, whose context still exists, and nothing writes it now.
        let data = unsafe { &*(to as *const [u8; SAMPLE_BYTES as usize]) };
        let mut digest = DefaultHasher::new();
        digest.write(data);
        Some(Record::Sample {
            address: block.start,
            bytes: block.end - block.start,
            packed_bytes: estimate::packed_bytes(data) as u64,
            digest: digest.finish() >> 32,
        })
    }
}

impl Sample {
    /// Queues its copy, and says whether it has. A copy from host memory would wait for the stream.
    pub fn queue(&self, stream: Stream, probe: &Probe) -> bool {
        // SAFETY: the place is this sample's. The launch's pages stay where they are until work that
        // is queued after this has ended, and the release of the memory waits for the sample.
        (probe.is_on_card)(self.from, self.device)
            && unsafe { stream.copy(self.to, self.from, SAMPLE_BYTES) }.is_ok()
    }
}
