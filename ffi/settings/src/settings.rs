//! The `ULMS_*` environment variables.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::str::FromStr;

use crate::host_memory::{local_ranks, usable_host_memory, usable_with};
use crate::{Amount, KernelNames};

/// The names of the variables.
pub mod variable {
    /// Sets [`analysis`](crate::Settings::analysis).
    pub const ANALYSIS: &str = "ULMS_ANALYSIS";
    /// Sets [`disk`](crate::Settings::disk).
    pub const DISK: &str = "ULMS_DISK";
    /// Sets [`disk_limit`](crate::Settings::disk_limit).
    pub const DISK_LIMIT: &str = "ULMS_DISK_LIMIT";
    /// Sets [`engine`](crate::Settings::engine).
    pub const ENGINE: &str = "ULMS_ENGINE";
    /// Sets [`gpu_memory`](crate::Settings::gpu_memory).
    pub const GPU_MEMORY: &str = "ULMS_GPU_MEMORY";
    /// Sets [`gpu_memory_factor`](crate::Settings::gpu_memory_factor).
    pub const GPU_MEMORY_FACTOR: &str = "ULMS_GPU_MEMORY_FACTOR";
    /// Sets [`host_memory`](crate::Settings::host_memory).
    pub const HOST_MEMORY: &str = "ULMS_HOST_MEMORY";
    /// Sets [`log_level`](crate::Settings::log_level).
    pub const LOG_LEVEL: &str = "ULMS_LOG_LEVEL";
    /// Sets [`map_all_for`](crate::Settings::map_all_for).
    pub const MAP_ALL_FOR: &str = "ULMS_MAP_ALL_FOR";
    /// Sets [`packing`](crate::Settings::packing).
    pub const PACKING: &str = "ULMS_PACKING";
    /// Sets [`rdma`](crate::Settings::rdma).
    pub const RDMA: &str = "ULMS_RDMA";
    /// Sets [`relay`](crate::Settings::relay).
    pub const RELAY: &str = "ULMS_RELAY";
    /// Sets [`stats`](crate::Settings::stats).
    pub const STATS: &str = "ULMS_STATS";
    /// Sets [`trace`](crate::Settings::trace).
    pub const TRACE: &str = "ULMS_TRACE";
}

/// The rest is left for the program's own growth.
const DEFAULT_HOST_MEMORY: Amount = Amount::Percent(80.0);

/// The rest is left for the program's checkpoints, and for other programs.
const DEFAULT_DISK_LIMIT: Amount = Amount::Percent(80.0);

/// Where an analysis is recorded if the user names no trace.
const ANALYSIS_TRACE: &str = "ulms-%p.trace";

/// Defines an enum whose variants are chosen by name, in any letter case.
macro_rules! choice {
    ($(#[$meta:meta])* $kind:ident { $($(#[$doc:meta])* $variant:ident = $name:literal,)+ }) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        $(#[$meta])*
        pub enum $kind { $($(#[$doc])* $variant,)+ }

        impl fmt::Display for $kind {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self { $(Self::$variant => $name,)+ })
            }
        }

        impl FromStr for $kind {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                [$((Self::$variant, $name)),+]
                    .into_iter()
                    .find_map(|(value, name)| name.eq_ignore_ascii_case(text.trim()).then_some(value))
                    .ok_or_else(|| format!("expected one of {}", [$($name),+].join(", ")))
            }
        }
    };
}

choice! {
    /// How memory is made to stretch.
    #[derive(Default)]
    Engine {
        /// Pages move between the device and pinned host memory.
        #[default]
        Paged = "paged",
        /// Allocations become managed memory, prefetched ahead of kernels.
        Unified = "unified",
    }
}

choice! {
    /// When pages are compressed, and checked for changes, as they leave the GPU.
    #[derive(Default)]
    Packing {
        /// While the job waits for the link or has much on the host, and the budget can spare the buffers.
        #[default]
        Auto = "auto",
        /// Whenever it can be done.
        Always = "always",
        /// The same, and as many packed pages as possible stay on the GPU.
        Card = "card",
        /// Never.
        Never = "never",
    }
}

choice! {
    /// When network cards may be given paged memory, where the driver allows it.
    #[derive(Default)]
    Rdma {
        /// Unless a kernel module lets a program register memory without telling CUDA.
        #[default]
        Auto = "auto",
        /// Even then.
        Always = "always",
        /// Never.
        Never = "never",
    }
}

choice! {
    /// When a thread of the library's makes the program's launches, so that the program need not wait for them.
    #[derive(Default)]
    Relay {
        /// While the job pages, unless it may use the driver in ways that the library cannot keep in order.
        #[default]
        Auto = "auto",
        /// Even with a driver that is newer than the library, or whose private functions are in use.
        Always = "always",
        /// Never.
        Never = "never",
    }
}

choice! {
    /// A message is shown when its level is at most the setting.
    #[derive(Default)]
    LogLevel {
        /// Failures.
        Error = "ERROR",
        /// What a user should know about.
        #[default]
        Warn = "WARN",
        /// Decisions, such as a change of budget.
        Info = "INFO",
        /// Single calls.
        Debug = "DEBUG",
    }
}

choice! {
    /// Which of a framework's hints prefetching may use. Every mode records all of them.
    Analysis {
        /// None.
        NoHints = "1",
        /// Its mallocs and frees.
        Allocations = "2",
        /// Its activations too.
        AllHints = "3",
    }
}

/// What the user asked for. `None` leaves the choice to the library.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings {
    /// The budget on each device. A share is of the card's total memory.
    pub gpu_memory: Option<Amount>,
    /// The host memory that all local ranks together may page to: see [`Self::host_limit`].
    pub host_memory: Option<Amount>,
    /// The folder to page to once the host limit is met.
    pub disk: Option<PathBuf>,
    /// How much all local ranks together may have there: see [`Self::disk_limit`].
    pub disk_limit: Option<Amount>,
    /// Where to write statistics, before [`expand_path`](crate::expand_path).
    pub stats: Option<PathBuf>,
    /// Where to write a trace, before [`expand_path`](crate::expand_path).
    pub trace: Option<PathBuf>,
    /// The engine.
    pub engine: Engine,
    /// When to pack pages.
    pub packing: Packing,
    /// When network cards may be given paged memory.
    pub rdma: Rdma,
    /// When launches are relayed.
    pub relay: Relay,
    /// The kernels that run with all memory mapped.
    pub map_all_for: KernelNames,
    /// A fixed share of the device, from 1 to 100 percent.
    pub gpu_memory_factor: Option<u32>,
    /// How much to say on standard error.
    pub log_level: LogLevel,
    /// The analysis mode.
    pub analysis: Option<Analysis>,
}

/// A variable whose value was refused.
#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    /// The variable's name.
    pub variable: &'static str,
    /// Its value.
    pub value: String,
    /// What is wrong with that.
    pub cause: String,
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}={:?} is not valid: {}",
            self.variable, self.value, self.cause
        )
    }
}

impl Settings {
    /// Reads the environment. A blank value counts as unset; a bad one gives one [`Problem`] and
    /// leaves that setting at its default.
    pub fn from_env() -> (Self, Vec<Problem>) {
        Self::from_lookup(|name| std::env::var_os(name))
    }

    /// Like [`Self::from_env`], with `lookup` in place of the environment.
    pub fn from_lookup(lookup: impl Fn(&str) -> Option<OsString>) -> (Self, Vec<Problem>) {
        let mut reader = Reader {
            lookup: &lookup,
            problems: Vec::new(),
        };
        let mut settings = Self {
            gpu_memory: reader.parse(variable::GPU_MEMORY, str::parse),
            host_memory: reader.parse(variable::HOST_MEMORY, str::parse),
            disk: reader.value(variable::DISK).map(PathBuf::from),
            disk_limit: reader.parse(variable::DISK_LIMIT, str::parse),
            stats: reader.value(variable::STATS).map(PathBuf::from),
            trace: reader.value(variable::TRACE).map(PathBuf::from),
            engine: reader
                .parse(variable::ENGINE, str::parse)
                .unwrap_or_default(),
            packing: reader
                .parse(variable::PACKING, str::parse)
                .unwrap_or_default(),
            rdma: reader.parse(variable::RDMA, str::parse).unwrap_or_default(),
            relay: reader
                .parse(variable::RELAY, str::parse)
                .unwrap_or_default(),
            map_all_for: reader
                .parse(variable::MAP_ALL_FOR, str::parse)
                .unwrap_or_default(),
            gpu_memory_factor: reader.parse(variable::GPU_MEMORY_FACTOR, parse_factor),
            log_level: reader
                .parse(variable::LOG_LEVEL, str::parse)
                .unwrap_or_default(),
            analysis: reader.parse(variable::ANALYSIS, str::parse),
        };
        if settings.analysis.is_some() {
            settings.trace.get_or_insert_with(|| ANALYSIS_TRACE.into());
        }
        (settings, reader.problems)
    }

    /// The host memory that this process may page to: its even share, among the local ranks, of
    /// [`Self::host_memory`] or of the default. A percentage is of [`usable_host_memory`].
    pub fn host_limit(&self) -> u64 {
        let amount = self.host_memory.unwrap_or(DEFAULT_HOST_MEMORY);
        amount.of(usable_host_memory()) / local_ranks()
    }

    /// The same, if the user's other jobs give back what they have `pinned`.
    pub fn host_limit_after(&self, pinned: u64) -> u64 {
        match self.host_memory {
            Some(_) => self.host_limit(),
            None => DEFAULT_HOST_MEMORY.of(usable_with(pinned)) / local_ranks(),
        }
    }

    /// This process's even share of what may be paged to a disk that has `free` bytes. A percentage
    /// is of those.
    pub fn disk_limit(&self, free: u64) -> u64 {
        let amount = self.disk_limit.unwrap_or(DEFAULT_DISK_LIMIT);
        amount.of(free).min(free) / local_ranks()
    }

    /// The most that the user's jobs may pin together, given what they have `pinned` by now. `None`
    /// for a job with a limit of its own.
    pub fn shared_host_limit(&self, pinned: u64) -> Option<u64> {
        self.host_memory.is_none().then(|| {
            let whole = usable_with(pinned);
            pinned + usable_host_memory().saturating_sub(whole - DEFAULT_HOST_MEMORY.of(whole))
        })
    }
}

struct Reader<'a> {
    lookup: &'a dyn Fn(&str) -> Option<OsString>,
    problems: Vec<Problem>,
}

impl Reader<'_> {
    /// The value without white space or quotes around it. A file saved on Windows leaves a CR,
    /// and `docker --env-file` leaves quotes.
    fn value(&self, variable: &str) -> Option<OsString> {
        let raw = (self.lookup)(variable)?;
        let value = match raw.as_bytes().trim_ascii() {
            [b'"', value @ .., b'"'] | [b'\'', value @ .., b'\''] | value => value,
        };
        (!value.is_empty()).then(|| OsStr::from_bytes(value).into())
    }

    fn parse<T>(
        &mut self,
        variable: &'static str,
        parser: fn(&str) -> Result<T, String>,
    ) -> Option<T> {
        let value = self.value(variable)?.to_string_lossy().into_owned();
        parser(&value)
            .map_err(|cause| {
                self.problems.push(Problem {
                    variable,
                    value,
                    cause,
                })
            })
            .ok()
    }
}

fn parse_factor(text: &str) -> Result<u32, String> {
    match text.strip_suffix('%').unwrap_or(text).trim().parse() {
        Ok(percent @ 1..=100) => Ok(percent),
        _ => Err("expected a whole percentage from 1 to 100".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(pairs: &[(&str, &str)]) -> (Settings, Vec<Problem>) {
        Settings::from_lookup(|wanted| {
            pairs
                .iter()
                .find(|(name, _)| *name == wanted)
                .map(|(_, value)| value.into())
        })
    }

    #[test]
    fn every_variable_is_read_as_typed() {
        let (settings, problems) = read(&[
            ("ULMS_GPU_MEMORY", "50%"),
            ("ULMS_HOST_MEMORY", "'2 gb'"),
            ("ULMS_DISK", "\"/mnt/my disk\"\r"),
            ("ULMS_DISK_LIMIT", " 1 TB"),
            ("ULMS_STATS", "my stats.json\r"),
            ("ULMS_TRACE", "%p.trace"),
            ("ULMS_ENGINE", "Unified "),
            ("ULMS_GPU_MEMORY_FACTOR", "80%"),
            ("ULMS_LOG_LEVEL", "info"),
            ("ULMS_ANALYSIS", "2"),
            ("ULMS_PACKING", "Never"),
            ("ULMS_RDMA", "always"),
            ("ULMS_RELAY", "NEVER"),
        ]);
        let expected = Settings {
            gpu_memory: Some(Amount::Percent(50.0)),
            host_memory: Some(Amount::Bytes(2 << 30)),
            disk: Some("/mnt/my disk".into()),
            disk_limit: Some(Amount::Bytes(1 << 40)),
            stats: Some("my stats.json".into()),
            trace: Some("%p.trace".into()),
            engine: Engine::Unified,
            gpu_memory_factor: Some(80),
            log_level: LogLevel::Info,
            analysis: Some(Analysis::Allocations),
            packing: Packing::Never,
            rdma: Rdma::Always,
            relay: Relay::Never,
            map_all_for: KernelNames::default(),
        };
        assert_eq!((settings, problems), (expected, vec![]));
    }

    #[test]
    fn jobs_share_the_default_host_limit_and_no_other() {
        let pinned = 100 * usable_host_memory();
        let limit = |settings: Settings| settings.shared_host_limit(pinned);
        assert!(limit(Settings::default()).unwrap() < pinned + usable_host_memory() / 10 * 9);
        assert_eq!(limit(read(&[(variable::HOST_MEMORY, "2G")]).0), None);
    }

    #[test]
    fn blank_means_unset() {
        let blank = [
            (variable::GPU_MEMORY, ""),
            (variable::STATS, " "),
            (variable::ENGINE, "\r"),
        ];
        assert_eq!(read(&blank), (Settings::default(), vec![]));
    }

    #[test]
    fn a_bad_value_gives_one_problem_and_the_default() {
        for (name, value) in [
            (variable::GPU_MEMORY, "8"),
            (variable::HOST_MEMORY, "1,5G"),
            (variable::ENGINE, "managed"),
            (variable::GPU_MEMORY_FACTOR, "0.8"),
            (variable::GPU_MEMORY_FACTOR, "101"),
            (variable::LOG_LEVEL, "loud"),
            (variable::ANALYSIS, "4"),
        ] {
            let (settings, problems) = read(&[(name, value)]);
            assert_eq!((settings, problems.len()), (Settings::default(), 1));
            assert!(
                problems[0]
                    .to_string()
                    .starts_with(&format!("{name}=\"{value}\""))
            );
        }
    }
}
