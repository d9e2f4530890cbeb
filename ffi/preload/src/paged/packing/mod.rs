//! Packing pages on their way out and unpacking them on their way in, so that fewer bytes cross the
//! link. While that pays, the pager lends some of its frames as staging [`buffer`]s. Each move then
//! follows a [`route`] of kernels and copies.

mod buffer;
mod copies;
mod route;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use cuda_sys_shim::cuda::*;
use ulms_core::packing::{self, Payoff, Pressure, Verdicts};
use ulms_core::paging::{LEAST_SPARE_SLOTS, Move, MoveKind};
use ulms_core::tuning::TUNING;
use ulms_settings::Packing;

use self::buffer::Buffer;
pub use self::buffer::Kernel;
pub use self::route::{Contents, Route, Step};
use super::device::Device;
use super::memory;
use super::state::State;
use super::tiers::Frame;
use crate::driver::{self, Context};
use crate::runtime::settings;

/// How often to count packed slots once no more are being made.
const SURVEY_INTERVAL: Duration = Duration::from_millis(50);

/// A buffer with a frame mapped under it.
type Staging = (Buffer, Frame);

#[derive(Default)]
pub struct Packer {
    /// Where the kernels were loaded, or failed to load.
    context: Option<Context>,
    addresses: Vec<u64>,
    unbacked: Vec<Buffer>,
    idle: Vec<Staging>,
    /// Their kernels found no room on the GPU, and are still queued.
    withdrawn: Vec<Staging>,
    /// Frames under buffers, those that moves have included.
    borrowed: usize,
    /// Frames that the pager does without, or is freeing.
    claimed: usize,
    /// Orders that wait for a buffer.
    postponed: VecDeque<Move>,
    pressure: Pressure,
    payoff: Payoff,
    /// The buffers that are of use, which once packing has stopped is one for each packed slot; and
    /// when that was decided.
    useful: Option<(usize, Instant)>,
    verdicts: Verdicts,
    /// Copies that seemed worth keeping and were not, so that any slots added for them can go.
    surplus_slots: usize,
}

impl Packer {
    fn is_packing(&self) -> bool {
        settings().packing == Packing::Always
            || (self.pressure.is_high() && !self.payoff.is_resting())
    }

    /// Whether a kernel can be expected to run.
    fn is_working(&self) -> bool {
        self.borrowed > 0 && self.withdrawn.is_empty()
    }
}

impl Device {
    /// The frames that the pager may use, and how many copies it should keep in flight each way.
    pub fn share_for_pager(&self) -> (usize, usize) {
        packing::share_for_pager(self.usable_frames(), self.packer.claimed)
    }

    /// The staging buffers to have while packing. As many more pages then need slots.
    pub fn most_buffers(&self) -> usize {
        let frames = self.usable_frames();
        match settings().packing {
            Packing::Auto => packing::buffers_for(frames),
            Packing::Always => packing::buffers_for(frames).max(usize::from(frames > 2)),
            Packing::Never => 0,
        }
    }

    /// Staging never takes memory that the program's pages need.
    fn buffers_wanted(&mut self) -> usize {
        let (frames, pages) = (self.usable_frames(), self.needed_pages());
        let room = frames.checked_sub(pages).unwrap_or_else(|| {
            (frames + self.tiers.host.slots()).saturating_sub(pages + LEAST_SPARE_SLOTS)
        });
        let most = self.most_buffers();
        let packer = &mut self.packer;
        if packer.is_packing() {
            packer.useful = Some((most, Instant::now()));
        } else if packer
            .useful
            .is_some_and(|(_, at)| at.elapsed() > SURVEY_INTERVAL)
        {
            let slots = self
                .backing
                .values()
                .filter_map(|backing| backing.slot.as_ref());
            // The slots of moves under way are not in sight.
            let packed = slots.filter(|slot| slot.contents.is_packed()).count() + packer.borrowed
                - packer.idle.len();
            packer.useful = (packed > 0).then(|| (packed, Instant::now()));
        }
        let worthwhile = packer.useful.map_or(0, |(buffers, _)| buffers.min(most));
        worthwhile
            .min(room)
            .min(packer.borrowed + packer.unbacked.len())
    }

    /// Borrows or returns frames, as far as can be done now.
    pub fn balance_staging(&mut self) {
        self.shed_surplus_slots();
        let wanted = self.buffers_wanted();
        let packer = &mut self.packer;
        let has_left = |(buffer, _): &mut Staging| {
            buffer.context.within(|| buffer.event.has_passed()) == Ok(true)
        };
        packer
            .idle
            .extend(packer.withdrawn.extract_if(.., has_left));
        self.return_staging(wanted);
        let (packer, free) = (&mut self.packer, &mut self.tiers.card.free);
        while packer.borrowed < wanted.min(packer.claimed)
            && let Some(frame) = free.last()
            && let Some(mut buffer) = packer.unbacked.pop_if(|buffer| {
                let access = buffer.context.device().map(driver::access_for);
                access
                    .and_then(|access| {
                        frame
                            .memory()
                            .map_for(buffer.address, self.page_bytes, &[access])
                    })
                    .is_ok()
            })
            && let Some(frame) = free.pop()
        {
            buffer.has_tail = false;
            packer.idle.push((buffer, frame));
            packer.borrowed += 1;
        }
        self.claim_for_staging(wanted);
    }

    /// Returns idle frames until `most` are borrowed. True if no more than that are.
    pub fn return_staging(&mut self, most: usize) -> bool {
        let packer = &mut self.packer;
        let is_unmapped =
            |(buffer, _): &mut Staging| memory::unmap(buffer.address, self.page_bytes).is_ok();
        while packer.borrowed > most
            && let Some((buffer, frame)) = packer.idle.pop_if(is_unmapped)
        {
            self.tiers.card.free.push(frame);
            packer.unbacked.push(buffer);
            packer.borrowed -= 1;
        }
        packer.borrowed <= most
    }

    fn claim_for_staging(&mut self, wanted: usize) {
        let claimed = wanted.max(self.packer.borrowed);
        if std::mem::replace(&mut self.packer.claimed, claimed) != claimed {
            self.announce_capacity();
        }
    }

    /// The pager's next order that can start now, and its route.
    pub fn next_order(&mut self) -> Option<(Move, Route)> {
        let is_blocked = self.packer.is_working() && self.packer.idle.is_empty();
        if !is_blocked && let Some(order) = self.packer.postponed.pop_front() {
            return Some(self.staged(order));
        }
        loop {
            let order = self.pager.as_mut()?.next_move()?;
            if !self.wants_staging(order) {
                return Some((order, self.route(order, None)));
            } else if !is_blocked {
                return Some(self.staged(order));
            }
            self.packer.postponed.push_back(order);
        }
    }

    fn wants_staging(&self, order: Move) -> bool {
        let is_packing = self.packer.is_working() && self.packer.is_packing();
        match order.kind {
            MoveKind::Evict => is_packing,
            MoveKind::Fetch if is_packing && self.lacks_fingerprint(order) => true,
            _ => self.must_unpack(order),
        }
    }

    fn staged(&mut self, order: Move) -> (Move, Route) {
        let is_working = self.packer.is_working();
        let staging = self.packer.idle.pop_if(|_| is_working);
        (order, self.route(order, staging))
    }
}

impl State {
    /// Call while the GPU is idle. Without the kernels, pages simply move as they are.
    pub fn load_packers(&mut self) {
        for &(context, ordinal) in &self.contexts {
            let Some(device) = self.devices.get_mut(&ordinal) else {
                continue;
            };
            let is_wanted = device.most_buffers() > 0;
            let packer = &mut device.packer;
            if !is_wanted || packer.context.is_some() {
                continue;
            }
            packer.context = Some(context);
            if packer.addresses.is_empty() {
                packer.addresses = device.tiers.reserve_aliases(TUNING.most_buffers);
            }
            match Buffer::load(context, &packer.addresses, device.page_bytes) {
                Ok(buffers) => packer.unbacked = buffers,
                Err(CUresult(code)) => {
                    log!(Info, "GPU {ordinal} cannot pack pages (CUDA error {code})")
                }
            }
        }
    }

    /// The context has ended, with all of its kernels. No move may be under way.
    pub fn forget_packers(&mut self, context: Context) {
        for device in self.devices.values_mut() {
            // There may be no context left in which to carry these out.
            for order in device.packer.postponed.drain(..) {
                device
                    .pager
                    .iter_mut()
                    .for_each(|pager| pager.finish_move(order.page, false));
            }
            if device
                .packer
                .context
                .take_if(|own| *own == context)
                .is_some()
            {
                device.packer.idle.append(&mut device.packer.withdrawn);
                device.return_staging(0);
                device.packer.idle.clear();
                device.packer.unbacked.clear();
                device.packer.borrowed = 0;
                device.claim_for_staging(0);
            }
        }
    }

    /// Time has passed, during which the GPU had nothing to do but wait for copies, or had.
    pub fn feel_pressure(&mut self, time: Duration, was_starved: bool) {
        for device in self.devices.values_mut() {
            device.packer.pressure.pass(time, was_starved);
        }
    }
}
