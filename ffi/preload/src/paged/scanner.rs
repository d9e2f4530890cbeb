//! Searching device memory for addresses. A kernel marks the chunks that hold any, and the host reads
//! only those.

use std::ops::Range;

use cuda_sys_shim::cuda::*;
use ulms_core::arguments::find_addresses;

use crate::driver::{Context, Function, Result, Stream, output};

const PTX: &str = concat!(include_str!("find_addresses.ptx"), "\0");
/// The kernel has this size built in.
const CHUNK_BYTES: u64 = 1 << 16;
/// One byte a chunk, so one round searches 4 GiB.
const MARKS: usize = 1 << 16;
const STAGED_CHUNKS: usize = 16;
const THREADS: u32 = 256;
const MOST_BLOCKS: u64 = 4096;

/// Handles that last as long as their context.
pub struct Scanner {
    context: Context,
    stream: Stream,
    function: Function,
    /// Pinned host memory: the marks, and then room for the chunks being read.
    buffer: u64,
}

impl Scanner {
    pub fn new(context: Context) -> Result<Self> {
        let bytes = MARKS + STAGED_CHUNKS * CHUNK_BYTES as usize;
        // SAFETY: the text ends in NUL, and `output` supplies the other pointers.
        context.within(|| unsafe {
            let module = output(|module| cuModuleLoadData(module, PTX.as_ptr().cast()))?;
            let in_module = || {
                let function = Function::in_module(module, c"ulms_find_addresses")?;
                let stream = context.new_stream()?;
                let buffer =
                    output(|buffer| cuMemHostAlloc(buffer, bytes, CU_MEMHOSTALLOC_DEVICEMAP))
                        .inspect_err(|_| stream.destroy())?;
                Ok(Self {
                    context,
                    stream,
                    function,
                    buffer: buffer as u64,
                })
            };
            in_module().inspect_err(|_| _ = cuModuleUnload(module))
        })
    }

    /// Calls `found(place, address)` for each word in `window`. The ranges must stay mapped, and only
    /// one search may use the scanner at a time.
    pub fn search(
        &self,
        ranges: impl Iterator<Item = Range<u64>>,
        window: &Range<u64>,
        mut found: impl FnMut(u64, u64),
    ) -> Result {
        let most_bytes = MARKS as u64 * CHUNK_BYTES;
        let mut pieces = ranges
            .flat_map(|range| {
                let starts =
                    (range.start.next_multiple_of(8)..range.end).step_by(most_bytes as usize);
                starts.map(move |start| start..range.end.min(start + most_bytes))
            })
            .peekable();
        let mut search = |start, bytes: &[u8]| {
            find_addresses(bytes, start, window, |offset, address| {
                found(start + offset as u64, address)
            })
        };
        let searched = self.context.within(|| {
            while pieces.peek().is_some() {
                // Each piece with the index of its first mark.
                let (mut round, mut marks) = (Vec::new(), 0);
                while let Some(piece) = pieces.next_if(|piece| marks + chunks_in(piece) <= MARKS) {
                    marks += chunks_in(&piece);
                    round.push((marks - chunks_in(&piece), piece));
                }
                let marked = self.mark(&round, marks, window)?;
                marked
                    .chunks(STAGED_CHUNKS)
                    .try_for_each(|chunks| self.read(chunks, &mut search))?;
            }
            Ok(())
        });
        // What was queued before the failure must not outlive the caller's hold on the ranges.
        searched.inspect_err(|_| self.context.wait_out(self.stream))
    }

    /// The bytes of a range, on the same terms as [`Scanner::search`].
    pub fn download(&self, range: &Range<u64>) -> Result<Vec<u8>> {
        let chunk = |start| start..range.end.min(start + CHUNK_BYTES);
        let chunks = Vec::from_iter(range.clone().step_by(CHUNK_BYTES as usize).map(chunk));
        let mut all = Vec::new();
        let mut append = |_, bytes: &[u8]| all.extend_from_slice(bytes);
        let mut groups = chunks.chunks(STAGED_CHUNKS);
        (self.context)
            .within(|| groups.try_for_each(|chunks| self.read(chunks, &mut append)))
            .inspect_err(|_| self.context.wait_out(self.stream))?;
        Ok(all)
    }

    /// Returns the chunks that hold addresses.
    fn mark(
        &self,
        round: &[(usize, Range<u64>)],
        marks: usize,
        window: &Range<u64>,
    ) -> Result<Vec<Range<u64>>> {
        // SAFETY: the buffer begins with at least this many marks, and our stream is idle.
        unsafe { (self.buffer as *mut u8).write_bytes(0, marks) };
        for (first_mark, piece) in round {
            let bytes = piece.end - piece.start;
            let arguments = [
                piece.start,
                bytes,
                window.start,
                window.end - window.start,
                self.buffer + *first_mark as u64,
            ];
            let blocks = bytes.div_ceil(8 * u64::from(THREADS)).min(MOST_BLOCKS) as u32;
            // SAFETY: the arguments match the PTX, the piece is mapped, and its marks are in the buffer.
            unsafe {
                self.function
                    .launch(blocks, THREADS, arguments, self.stream)
            }?;
        }
        self.stream.synchronize()?;
        // SAFETY: as above; the kernels have finished.
        let marks = unsafe { std::slice::from_raw_parts(self.buffer as *const u8, marks) };
        let marked = round.iter().flat_map(|(first_mark, piece)| {
            let starts = piece
                .clone()
                .step_by(CHUNK_BYTES as usize)
                .zip(&marks[*first_mark..]);
            starts
                .filter(|(_, mark)| **mark != 0)
                .map(|(start, _)| start..piece.end.min(start + CHUNK_BYTES))
        });
        Ok(marked.collect())
    }

    /// Calls `visit` with the start and the bytes of each chunk.
    fn read(&self, chunks: &[Range<u64>], visit: &mut impl FnMut(u64, &[u8])) -> Result {
        let staged = || {
            chunks
                .iter()
                .zip((self.buffer + MARKS as u64..).step_by(CHUNK_BYTES as usize))
        };
        // SAFETY: each chunk is mapped, and has a place of its own in the buffer.
        staged().try_for_each(|(chunk, at)| unsafe {
            self.stream.copy(at, chunk.start, chunk.end - chunk.start)
        })?;
        self.stream.synchronize()?;
        for (chunk, at) in staged() {
            // SAFETY: the copy into this place has finished.
            let bytes = unsafe {
                std::slice::from_raw_parts(at as *const u8, (chunk.end - chunk.start) as usize)
            };
            visit(chunk.start, bytes);
        }
        Ok(())
    }
}

fn chunks_in(range: &Range<u64>) -> usize {
    (range.end - range.start).div_ceil(CHUNK_BYTES) as usize
}
