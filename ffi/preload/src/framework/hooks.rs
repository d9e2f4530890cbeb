//! The seven hooks of `ulms.h`.

use std::ffi::c_void;

use crate::runtime::guard;

#[unsafe(no_mangle)]
extern "C" fn fromFrameworkMalloc(block: *mut c_void, bytes: usize) {
    guard((), || {
        super::tensor_created(block as u64, bytes as u64, true)
    });
}

#[unsafe(no_mangle)]
extern "C" fn fromFrameworkFree(block: *mut c_void) {
    guard((), || super::tensor_dropped(block as u64));
}

#[unsafe(no_mangle)]
extern "C" fn fromFrameworkActivateTensor(address: u64, bytes: u64) {
    guard((), || super::tensor_activated(address, bytes));
}

#[unsafe(no_mangle)]
extern "C" fn fromFrameworkDeactivateTensor(address: u64, bytes: u64) {
    guard((), || super::tensor_deactivated(address, bytes));
}

// The ABI has these three, but gives them no effect on memory.

#[unsafe(no_mangle)]
extern "C" fn fromFrameworkTouchTensor(address: u64, bytes: u64) {
    guard((), || log!(Debug, "touch {address:x} {bytes}"));
}

#[unsafe(no_mangle)]
extern "C" fn fromFrameworkEnterFunction() {}

#[unsafe(no_mangle)]
extern "C" fn fromFrameworkExitFunction() {}
