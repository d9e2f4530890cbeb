//! The page's tables of where the time goes, in the words of someone who writes models.

use rustc_hash::FxHashMap;
use serde_json::{Value, json};
use ulms_core::roles::{LOSS, OPTIMIZER};
use ulms_settings::Size;

use super::costs::{Cause, Cost, charge, ranked};
use super::detail::Detail;
use super::units::duration;
use crate::simulate::{Age, Work};

const ROWS: usize = 10;
/// The kernels that are listed under each kind of work.
const KERNELS: usize = 4;

/// A kind of work. A kernel whose name tells nothing is a kind of its own.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Kind {
    Role(&'static str),
    Other(Work),
}

pub fn tables(detail: &Detail<'_>) -> Value {
    let (costs, names) = (&detail.costs, &detail.names);
    let steps = detail.outcome.judged().steps as f64;
    let all_lost: f64 = costs.by_work.values().map(|it| it.lost as f64).sum();
    let figures = |cost: Cost| {
        json!({
            "lost": duration(cost.lost as f64 / steps / 1e9),
            "percent": (100.0 * cost.lost as f64 / all_lost.max(1.0)).round() as u8,
            "running": duration(cost.running as f64 / steps / 1e9),
            "count": format!("{:.0}", (cost.count as f64 / steps).ceil()),
        })
    };
    let kind_of = |work| names.role(work).map_or(Kind::Other(work), Kind::Role);
    let name_of = |kind| match kind {
        Kind::Role(role) => role.to_owned(),
        Kind::Other(work) => names.of(work),
    };

    let (mut by_kind, mut members) = (FxHashMap::default(), FxHashMap::<_, Vec<_>>::default());
    for (work, cost) in ranked(&costs.by_work) {
        let kind = kind_of(work);
        charge(&mut by_kind, kind, cost);
        if let Kind::Role(role) = kind {
            members.entry(role).or_default().push(work);
        }
    }
    let kinds = ranked(&by_kind).take(ROWS).map(|(kind, cost)| {
        let role = match kind {
            Kind::Role(role) => role,
            Kind::Other(_) => "",
        };
        let kernels = members.get(role).into_iter().flatten().take(KERNELS);
        json!({
            "figures": figures(cost),
            "name": name_of(kind),
            "hint": hint(role).filter(|_| cost.lost as f64 > all_lost / ROWS as f64),
            "kernels": Value::from_iter(kernels.map(|&work| names.of(work))),
        })
    });
    let causes = ranked(&costs.by_cause).map(|(cause, cost)| {
        let (name, remedy) = describe(cause);
        json!({"figures": figures(cost), "name": name, "remedy": remedy})
    });
    let blocks = ranked(&costs.by_block).take(ROWS).map(|(block, cost)| {
        json!({
            "figures": figures(cost),
            "size": Size(block.bytes).to_string(),
            "address": format!("{:x}", block.address),
            "age": age_in_short(block.age),
            "name": name_of(kind_of(cost.last)),
        })
    });
    json!({
        "causes": Value::from_iter(causes),
        "kinds": Value::from_iter(kinds),
        "blocks": Value::from_iter(blocks),
    })
}

/// What it is, and what helps.
fn describe(cause: Cause) -> (&'static str, &'static str) {
    match cause {
        Cause::AcrossTheLink => (
            "Kernels that need more than the budget at once",
            "Split their largest tensor, with a smaller batch or a loss in chunks. They can cost many times more than shown.",
        ),
        Cause::Waiting(Age::Lasting) => (
            "Data kept from step to step: weights, optimizer state, caches",
            "Fewer bits for those, or more work for each pass over them: a larger batch, or gradient accumulation.",
        ),
        Cause::Waiting(Age::OfThisStep) => (
            "Data from earlier in the step: activations saved for backward, gradients",
            "Gradient checkpointing, mixed precision, or a smaller batch with gradient accumulation.",
        ),
        Cause::Waiting(Age::New) => (
            "Room for new tensors, while older ones leave",
            "Keep less: gradient checkpointing, a smaller batch, or torch.no_grad() where nothing is trained.",
        ),
        Cause::Waiting(Age::Unknown) => (
            "Data from earlier in the run",
            "A trace of at least five steps would tell weights from activations.",
        ),
    }
}

fn age_in_short(age: Age) -> &'static str {
    match age {
        Age::Lasting => "kept between steps",
        Age::OfThisStep => "from earlier in the step",
        Age::New => "new",
        Age::Unknown => "from earlier",
    }
}

fn hint(role: &str) -> Option<&'static str> {
    match role {
        OPTIMIZER => Some("fused=True passes over the state once, and makes no temporaries."),
        LOSS => Some(
            "Logits and unfused attention are large: try a loss in chunks, or scaled_dot_product_attention.",
        ),
        _ => None,
    }
}
