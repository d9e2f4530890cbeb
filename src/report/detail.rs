//! The one budget that is shown in detail.

use anyhow::Result;

use super::activity::Activity;
use super::costs::Costs;
use super::names::Names;
use super::perfetto::Timeline;
use crate::simulate::{Event, Outcome, Trace};

pub struct Detail<'a> {
    pub outcome: &'a Outcome,
    pub names: Names,
    pub costs: Costs,
    pub run: Activity,
    pub typical_step: Option<Activity>,
}

impl<'a> Detail<'a> {
    /// Replays a budget again, now that its length and its steps are known.
    pub fn new(
        trace: &Trace<'_>,
        outcome: &'a Outcome,
        mut timeline: Option<Timeline>,
    ) -> Result<Self> {
        let mut detail = Self {
            outcome,
            names: Names::default(),
            costs: Costs::default(),
            run: Activity::new(0..outcome.totals.time as u64),
            typical_step: outcome.typical_step().map(|it| Activity::new(it.times())),
        };
        let judged = outcome.judged().times();
        trace.replay(outcome.gpu_memory, &mut |event| {
            if let Event::Name { kernel, text } = event {
                detail.names.insert(kernel, text);
            }
            if matches!(event, Event::Operation { start, .. } if judged.contains(&start)) {
                detail.costs.add(&event);
            }
            detail.run.add(&event);
            if let Some(step) = &mut detail.typical_step {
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
