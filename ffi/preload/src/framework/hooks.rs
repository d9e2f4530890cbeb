//! The seven hooks of `ulms.h`.

use std::ffi::c_void;

use crate::relay;
use crate::runtime::guard;

#[inline]
fn report(handle: fn(u64, u64), address: u64, bytes: u64) {
    guard((), || relay::report(handle, address, bytes));
}

#[unsafe(no_mangle)]
extern "C" fn fromFrameworkMalloc(block: *mut c_void, bytes: usize) {
    report(super::tensor_created::<true>, block as u64, bytes as u64);
}

#[unsafe(no_mangle)]
extern "C" fn fromFrameworkFree(block: *mut c_void) {
    report(|address, _| super::tensor_dropped(address), block as u64, 0);
}

#[unsafe(no_mangle)]
extern "C" fn fromFrameworkActivateTensor(address: u64, bytes: u64) {
    report(super::tensor_activated, address, bytes);
}

#[unsafe(no_mangle)]
extern "C" fn fromFrameworkDeactivateTensor(address: u64, bytes: u64) {
    report(super::tensor_deactivated, address, bytes);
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
