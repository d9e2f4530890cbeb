//! Finding a driver function the first time that it is called.

use std::ffi::{CStr, c_void};
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

/// Gives the address of the driver's export of that name, or null.
pub type Resolver = fn(&CStr) -> *mut c_void;

/// No function lies at this address.
const ABSENT: usize = 1;

static RESOLVER: OnceLock<Resolver> = OnceLock::new();

/// Chooses how driver functions are found; the first choice stands.
///
/// The caller supplies it because a process that interposes `dlsym` must not look through its own hook.
pub fn set_resolver(resolver: Resolver) {
    RESOLVER.get_or_init(|| resolver);
}

/// One export of the driver.
pub struct Entry {
    name: &'static CStr,
    /// Null until found, or [`ABSENT`]. Every writer stores the same code address, so Relaxed is enough.
    address: AtomicPtr<c_void>,
}

impl Entry {
    /// `name` ends in its only NUL.
    pub const fn new(name: &'static str) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else {
            panic!("a symbol name ends in its only NUL")
        };
        Self {
            name,
            address: AtomicPtr::new(ptr::null_mut()),
        }
    }

    /// The symbol's name.
    pub fn name(&self) -> &'static CStr {
        self.name
    }

    /// The driver's function, or null if no driver is loaded or it lacks this one.
    #[inline]
    pub fn address(&self) -> *mut c_void {
        match self.address.load(Relaxed) {
            address if address.addr() > ABSENT => address,
            address if address.is_null() => self.resolve(),
            _ => ptr::null_mut(),
        }
    }

    /// Looks the function up for the last time. The driver must be loaded.
    pub fn settle(&self) {
        if self.address().is_null() {
            let absent = ptr::without_provenance_mut(ABSENT);
            self.address.store(absent, Relaxed);
        }
    }

    #[cold]
    fn resolve(&self) -> *mut c_void {
        let address = RESOLVER
            .get()
            .map_or(ptr::null_mut(), |resolve| resolve(self.name));
        self.address.store(address, Relaxed);
        address
    }
}
