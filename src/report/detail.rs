//! The one budget that is shown in detail.

use anyhow::Result;

use super::activity::Activity;
use super::costs::Costs;
use super::names::Names;
use super::perfetto::Timeline;
use super::sweep::Sweep;
use crate::simulate::{Event, Speeds, Trace};

pub struct Detail {
    pub names: Names,
    pub costs: Costs,
    pub run: Activity,
    pub median_step: Option<Activity>,
}

impl Detail {
    /// Replays the sweep's chosen budget again, now that its length and its steps are known.
    pub fn new(
        trace: &Trace<'_>,
        speeds: Speeds,
        sweep: &Sweep,
        mut timeline: Option<Timeline>,
    ) -> Result<Self> {
        let chosen = sweep.chosen();
        let mut detail = Self {
            names: Names::default(),
            costs: Costs::default(),
            run: Activity::new(0..(chosen.total_seconds * 1e9) as u64),
            median_step: sweep.median_step.clone().map(Activity::new),
        };
        trace.replay(&[chosen.gpu_memory], speeds, &mut |event| {
            if let Event::Name { kernel, text } = event {
                detail.names.insert(kernel, text);
            }
            detail.costs.add(&event);
            detail.run.add(&event);
            if let Some(step) = &mut detail.median_step {
                step.add(&event);
            }
            if let Some(timeline) = &mut timeline {
                timeline.add(&event, &detail.names);
            }
        })?;
        timeline.map(Timeline::finish).transpose()?;
        Ok(detail)
    }
}
