//! Messages that depend on the log level.

/// `log!(Warn, "...")` writes a line if `ULMS_LOG_LEVEL` admits that level.
macro_rules! log {
    ($level:ident, $($message:tt)*) => {
        if ulms_settings::LogLevel::$level <= $crate::runtime::settings().log_level {
            $crate::stderr::write_line(format_args!($($message)*));
        }
    };
}
