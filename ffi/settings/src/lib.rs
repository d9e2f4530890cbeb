//! Settings and statistics that the command and the preload library share.
