//! Every number that trades one cost for another in the paging decisions.
//!
//! They change speed and memory use, never results. Limits that correctness depends on, such as the
//! grace of dropped blocks, stay with their code.

use core::time::Duration;

/// Declares the struct and its one value together, so that each number stands beside its reason.
macro_rules! tuning {
    ($($(#[$reason:meta])+ $name:ident: $unit:ty = $value:expr,)*) => {
        /// The tuning constants. See [`TUNING`] for their values.
        pub struct Tuning {
            $($(#[$reason])+ pub $name: $unit,)*
        }

        /// The values, which were tuned on an H100 and on traces from one.
        pub const TUNING: Tuning = Tuning { $($name: $value,)* };
    };
}

tuning! {
    // Moves.

    /// Copies in flight each way: enough to keep the link busy while pages are mapped, and few
    /// enough that an urgent one does not queue for long.
    copies_in_flight: usize = 6,
    /// The same while packing, whose kernels start late when the program's own fill the GPU. It is at
    /// least half of the staging buffers.
    copies_in_flight_when_packing: usize = 8,
    /// Bytes queued for the host, and so how long a mapping may wait for the copy engine: about 1 ms.
    outbound_bytes: u64 = 48 << 20,
    /// Mappings in a row. More would leave both directions of the link unattended.
    mappings_in_a_batch: usize = 8,
    /// Bytes that may leave the card ahead of need, besides a sixteenth of the overflow.
    evicted_ahead_bytes: u64 = 256 << 20,
    /// Pages' worth of bytes that one fence may stand for, so that it never keeps much memory from moving.
    batch_pages: u64 = 8,
    /// Operations that one fence may stand for, for the same reason.
    batch_operations: usize = 128,

    // The relay.

    /// Calls by which the program may be ahead of the GPU and still be relayed. The driver queues about
    /// a thousand before a launch blocks, and a relay that blocked would hold up every thread.
    relayed_lead: u64 = 896,
    /// Calls that are made directly after two threads were seen at different work: about a step.
    direct_calls: u64 = 4096,

    // Plans.

    /// Steps of planning that each page touched pays for, since no page moves meanwhile.
    plan_work_per_touch: usize = 8,
    /// Steps of planning that each operation pays for, in a job of very many pages and blocks.
    plan_work_per_operation: u64 = 16,
    /// Times that a plan with nothing to do lasts longer, since planning is then most of the cost.
    quiet_plan_factor: u64 = 4,
    /// Operations, or a quarter of a longer period, after which a plan is stale in any case.
    plan_operations: u64 = 1024,
    /// Operations for which a page in continuous use may be idle. A loop over such pages keeps its plan.
    pause_operations: u64 = 8,
    /// Thousandths of the frames that the forecast may not fill, so that copies can run ahead.
    reserve_per_mille: usize = 15,
    /// Frames in that reserve, up to a twentieth of all, since a dead page keeps its frame for a while.
    least_reserve: usize = 8,
    /// Operations ahead at which the page of an expected block gets its frame: a few mappings' time.
    backing_operations: u64 = 128,
    /// Pages that must have become good victims before a plan is made again just to name them.
    least_new_victims: u64 = 8,
    /// Steps of planning that each of those pays for.
    plan_work_per_victim: u64 = 1000,
    /// Operations that a plan lasts at least, if only a coming shortage ends it. Few pages could leave in fewer.
    least_renewal: u64 = 32,
    /// Times as soon as its blocks say that a page with room for another counts as needed, while new
    /// blocks may land anywhere.
    open_page_divisor: u64 = 4,
    /// Empty sectors that would double a victim's distance: an all but empty page counts as needed
    /// 30% later. More would upset the order of fetches.
    empty_sectors_to_double: u64 = 210,
    /// The pages that take the overflow upon them, in hundredths of it. Each is on the card for a while too.
    spread_percent: u64 = 130,

    // The forecast.

    /// Operations remembered: a step of a large model with a dozen accumulated batches.
    history_operations: usize = 1 << 16,
    /// Operations remembered for a job whose blocks are never idle for long.
    short_history_operations: usize = 1 << 13,
    /// Uses of blocks remembered, which bounds the memory.
    history_uses: usize = 1 << 18,
    /// Uses remembered for one operation, so that a graph does not push out all others.
    uses_per_operation: usize = 1 << 10,
    /// Operations that a following cursor may step from where it was expected. Stale pointers vote for more.
    cursor_step: u64 = 48,
    /// Operations that it may skip on the evidence of the kernel alone.
    cursor_lookahead: u64 = 3,
    /// Operands that have a say in where it goes, which bounds the work.
    voters: usize = 8,
    /// Earlier uses of each that are candidates for relocation, which bounds the search.
    candidates_per_block: usize = 96,
    /// Operations of idleness that make a block a *landmark*, whose use says where the program is.
    landmark_idleness: u64 = 32,
    /// Landmarks missed in a row before the cursor is lost. Fewer are noise.
    lost_landmarks: u64 = 2,
    /// Returns of its twin to use that a block may miss before it counts as idle. Fewer are stale pointers.
    missed_returns: u64 = 2,
    /// Disagreements in the last 16 operations before it is lost. Fewer are noise.
    lost_disagreements: u64 = 12,
    /// Points for a pair of operations that differ, where a like pair scores one.
    unlike_score: i64 = -2,
    /// Points below its best at which a comparison of two pasts stops.
    give_up_score: i64 = 24,
    /// Points that a new position must gain over the present one, so that the cursor does not flit.
    relocation_margin: i64 = 3,
    /// Comparisons that relocation earns with each operation, which bounds its share of the time.
    credit_per_operation: i64 = 24,
    /// Comparisons that it can save up, which bounds one pause.
    most_credit: i64 = 1 << 17,

    // Packing.

    /// Staging buffers for both directions together. More take frames and gain nothing.
    most_buffers: usize = 24,
    /// The same for most jobs. More must be repaid by an overflow of four times their square, in pages.
    usual_buffers: usize = 12,
    /// Staging buffers with fewer than which the link stands idle for longer than packing saves.
    least_buffers: usize = 8,
    /// Pages of overflow that repay one buffer, whose own frame adds to the overflow.
    overflow_per_buffer: usize = 8,
    /// Staging buffers for the smallest overflow, which leaves the link idle in any case.
    buffers_for_small_overflow: usize = 3,
    /// Frames for each buffer, so that a small budget keeps its frames.
    frames_per_buffer: usize = 7,
    /// Evictions of each page in a trial: with two, it shows whether it changes.
    trial_evictions_per_page: usize = 2,
    /// A trial fails if it saves less than one byte in this many, which would not repay the kernels.
    least_saving_divisor: u64 = 32,
    /// Times that the rest after a failed trial is longer than it, so that trials cost little.
    rest_factor: usize = 16,
    /// Tries at packing one page. The first has no fingerprint to match.
    tries_per_page: u8 = 2,
    /// Evictions after which a page is tried again, since it may well hold other data.
    round_evictions: u8 = 16,
    /// Pages that may change before untested ones are no longer taken to be frozen.
    changes_tolerated: usize = 4,
    /// Unchanged pages that excuse one more change.
    steady_pages_per_change: usize = 4,
    /// Packing goes on while the GPU waits for copies for more than one part in this many of the time.
    pressure_weight: u32 = 200,
    /// Weighted waiting at which it begins: a millisecond of real waiting.
    pressure_to_begin: Duration = Duration::from_millis(200),
    /// Time by which it may outlast the waiting, since it may be why the waiting stopped.
    most_pressure: Duration = Duration::from_secs(10),
    /// Bytes in the bank from which pages are packed for the memory's sake, whatever the link.
    dense_bytes: u64 = 512 << 20,
    /// Hundredths of a page that an allocation may count on packing to save. What packs better than
    /// bfloat16, as zeros do, seldom stays so.
    most_saving_percent: u64 = 37,

    // The bank, slots and the disk.

    /// Free bytes below which a tier grows, so that evictions do not wait for it.
    least_lead_bytes: u64 = 48 << 20,
    /// Bytes by which it then grows, which several threads can pin together.
    growth_bytes: u64 = 128 << 20,
    /// Bytes that are pinned for copies, besides an eighth of what the bank needs. The same pages
    /// tend to leave again, so a few serve.
    copy_bytes: u64 = 256 << 20,
    /// Time, and at least a period of the job, for which memory must go unneeded before it is given back.
    unneeded_time: Duration = Duration::from_secs(2),
    /// Pieces that a stored page has at most, as long as worthless copies can make way for it.
    few_pieces: usize = 3,
    /// Shifts in flight each way: enough to keep a disk busy while pages are copied and checked.
    shifts_in_flight: usize = 4,
    /// Pages of the bank that are ranked for each one that is chosen for the disk.
    pages_per_cold_page: usize = 128,
    /// The pause after a tier has given nothing. It doubles each time, up to 128 times as long.
    refusal_pause: Duration = Duration::from_millis(10),
    /// Refusals in a row after which an operation gives up. Fewer may be passing faults.
    refusals_tolerated: u32 = 4,

    // The shelf.

    /// What a page's way over the shelf costs besides its packing and unpacking: two driver calls, and
    /// the starts of four kernels.
    shelving_time: Duration = Duration::from_micros(160),
    /// Hundredths of the frames by which the shelf grows or shrinks: enough for the gain to show.
    shelf_step_percent: usize = 15,
    /// Such steps at most. The other frames are for what is in use, or on its way.
    shelf_steps: usize = 4,
    /// Time for which a size is tried, at the least. Each trial lasts for whole periods of the job.
    shelf_trial: Duration = Duration::from_secs(1),
    /// One part in this many of a trial's time must be saved for its size to be kept. Less is noise.
    shelf_gain_divisor: u32 = 50,
    /// Trials' worth of time between two that fail, at most, so that they cost little.
    longest_shelf_rest: u32 = 256,
    /// Copies to the host under way at which a page goes to the shelf, whatever its share so far.
    backlog_copies: usize = 2,

    // Very large blocks.

    /// A block is very large if a budget holds fewer than this many. Bringing it in pushes out the others.
    large_blocks_per_budget: u64 = 2,
    /// Times that a card's memory is as fast as its link: 40 to 80 on the cards of recent years.
    card_to_link: f64 = 50.0,
    /// A kernel uses little of a slice if it takes under one part in this many of the time to read it.
    sparse_divisor: f64 = 4.0,

    // Graphs.

    /// Bytes that a segment may name beyond its first node. Their kernels outlast its launch, and
    /// none of its pages can move while it runs.
    segment_bytes: u64 = 128 << 20,
    /// Such segments that a budget holds, at the least.
    segments_per_budget: u64 = 32,
    /// Segments' worth of bytes from which a child graph is cut too. Each change to it then cuts it anew.
    segments_per_child: u64 = 8,

    // The end of paging.

    /// Operations for which live pages must fit, at the least, before all are brought in.
    settling_operations: u64 = 4096,
    /// Operations with no move before paging ends, if everything allocated fits.
    quiet_when_fitting: u64 = 256,
    /// The same if only the live data fits. It outlasts the quiet part of a training step, since
    /// ending forgets the forecast, and it grows each time that paging begins again.
    quiet_with_gaps: u64 = 8192,
    /// The same if the job goes round a loop meanwhile, which a part of a step does not.
    quiet_in_a_loop: u64 = 512,
    /// Times as long as it took to touch its pages that a loop must have run.
    rounds_of_a_loop: u64 = 4,
    /// Times as long as the wait for it that an end of paging must last, to have been worth making.
    pause_per_wait: u64 = 2,
    /// Time after the last free before memory goes back to the driver, since more is often wanted soon.
    tidy_delay: Duration = Duration::from_millis(200),

    // The unified engine.

    /// One part in this many of the device is kept free, so that a prefetch seldom waits for an eviction.
    unified_reserve_divisor: u64 = 16,
    /// Operations that one ranking of victims serves, since it looks at every piece.
    ranking_operations: u64 = 16,
}
