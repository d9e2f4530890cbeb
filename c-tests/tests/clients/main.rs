//! The C clients in `c-tests/clients`, on the simulated driver, with and without the preload library.

mod card;
mod driver;
mod extras;
mod faults;
mod frameworks;
mod harness;
mod limits;
mod losses;
mod nccl;
mod packing;
mod parts;
mod platforms;
mod process;
mod relay;
mod segments;
mod sharing;
mod tiers;
mod topics;
mod traces;
mod unseen;
mod xla;
