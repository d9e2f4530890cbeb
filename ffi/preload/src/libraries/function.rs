//! One function of a library: finding the real one, and observing a call on the way to it.

use std::ffi::{CStr, c_void};

use ulms_core::block_map::BlockMap;
use ulms_core::epoch::enter;
use ulms_core::hints::Evidence;
use ulms_core::trace::Record;

use super::operands::{GET_ATTRIBUTE, GetAttribute, Operands};
use crate::current_gemm::{self, NO_OPERANDS};
use crate::gate::GATE;
use crate::runtime::{guard, is_forked};
use crate::{batches, captures, factor, framework, linker, unified};

const IN_REGISTERS: usize = 6;
const MOST_ARGUMENTS: usize = 23;
/// `CUBLAS_STATUS_NOT_INITIALIZED`; to cuDNN it is a failure too.
const NOT_INITIALIZED: i32 = 1;
/// Where to look for a function that is neither in its caller's scope nor in the global one.
const SONAMES: [&CStr; 8] = [
    c"libcublas.so.13",
    c"libcublas.so.12",
    c"libcublas.so.11",
    c"libcublasLt.so.13",
    c"libcublasLt.so.12",
    c"libcublasLt.so.11",
    c"libcudnn.so.9",
    c"libcudnn.so.8",
];

pub struct Function {
    pub name: &'static CStr,
    pub arguments: usize,
    pub operands: Operands,
    /// The real function for each call site so far. One process may hold two versions of a
    /// library, and a handle of one is garbage to the other.
    pub targets: BlockMap<usize>,
}

/// What an export's stub leaves on the stack. The caller's other arguments follow.
#[repr(C)]
pub struct Frame {
    registers: [u64; IN_REGISTERS],
    return_address: u64,
}

impl Function {
    #[inline]
    fn target(&self, call_site: u64) -> Option<usize> {
        if let Some(known) = self.targets.get(call_site, &enter()) {
            return Some(*known.value());
        }
        let target = self.look_up(call_site as *const c_void)?;
        self.targets.insert(call_site..call_site, target, &enter());
        Some(target)
    }

    #[cold]
    pub fn look_up(&self, caller: *const c_void) -> Option<usize> {
        let own_file = linker::file_of(serve as *const c_void);
        let in_library = |library: &CStr| linker::find_in_library(library, self.name);
        // The program itself has no path, and its scope is the global one.
        let library = linker::segment_at(caller).filter(|segment| !segment.path.is_empty());
        (library.into_iter().map(|library| in_library(library.path)))
            .chain([linker::find_next(self.name)])
            .chain(SONAMES.into_iter().map(in_library))
            .find(|found| !found.is_null() && linker::file_of(found.cast_const()) != own_file)
            .map(|found| found as usize)
    }

    /// # Safety
    /// `arguments` are those of a call of this function at `target`.
    unsafe fn observe(&self, arguments: &[u64], target: usize) {
        let function = self.name.to_str().unwrap_or_default();
        framework::note(Record::Call { function });
        if function.starts_with("cudnn") {
            factor::note(Evidence::Cudnn);
        }
        // The paged engine must not narrow a block by a guess, so only the other one asks.
        if let (Operands::Gemm(layout), true) = (self.operands, unified::is_chosen()) {
            current_gemm::set(layout.operands(arguments).unwrap_or(NO_OPERANDS));
        }
        let is_wanted = || GATE.is_paging() || captures::is_any_under_way();
        let get_attribute = || is_wanted().then(|| attribute_getter_beside(target))?;
        // SAFETY: the caller's.
        if let Some(batches) = unsafe { self.operands.batches(arguments, get_attribute) } {
            batches::begin(batches);
        }
    }
}

/// The function that reads a layout object, from the library that has `target`.
fn attribute_getter_beside(target: usize) -> Option<GetAttribute> {
    static GETTERS: BlockMap<usize> = BlockMap::new();
    let key = target as u64;
    let known = GETTERS.get(key, &enter()).map(|known| *known.value());
    let getter = known.or_else(|| {
        let library = linker::segment_at(target as *const c_void)?;
        let getter = linker::find_in_library(library.path, GET_ATTRIBUTE) as usize;
        GETTERS.insert(key..key, getter, &enter());
        Some(getter)
    })?;
    // SAFETY: null, or the function that `cublasLt.h` declares with this signature.
    unsafe { std::mem::transmute::<usize, Option<GetAttribute>>(getter) }
}

/// # Safety
/// `frame` is that of a call of `function` by the rules of its library.
pub unsafe extern "C" fn serve(frame: *const Frame, function: &Function) -> i32 {
    let mut words = [0; MOST_ARGUMENTS];
    let on_stack = function.arguments.saturating_sub(IN_REGISTERS);
    // SAFETY: the stub pushed the frame, below the caller's `on_stack` further arguments.
    let (
        Frame {
            registers,
            return_address,
        },
        rest,
    ) = unsafe {
        (
            &*frame,
            std::slice::from_raw_parts(frame.add(1).cast::<u64>(), on_stack),
        )
    };
    (words.iter_mut().zip(registers.iter().chain(rest)))
        .for_each(|(word, argument)| *word = *argument);

    let Some(target) = guard(None, || function.target(*return_address)) else {
        guard((), || {
            log!(
                Error,
                "{:?} was called, but no loaded library defines it",
                function.name
            )
        });
        return NOT_INITIALIZED;
    };
    if !is_forked() {
        // SAFETY: the caller's.
        guard((), || unsafe {
            function.observe(&words[..function.arguments], target)
        });
    }
    let [a, b, c, d, e, f, stacked @ ..] = words;
    // SAFETY: the library's own function gets the caller's own arguments. A struct this large goes
    // on the stack word by word, and the caller removes it, so the surplus is harmless.
    let status =
        unsafe { std::mem::transmute::<usize, Target>(target)(a, b, c, d, e, f, Stacked(stacked)) };
    current_gemm::set(NO_OPERANDS);
    batches::end();
    status
}

#[repr(C)]
struct Stacked([u64; MOST_ARGUMENTS - IN_REGISTERS]);

type Target = unsafe extern "C" fn(u64, u64, u64, u64, u64, u64, Stacked) -> i32;
