//! Reading a launch's arguments, whose types the driver does not tell.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr::null_mut;

use cuda_sys_shim::cuda::*;
use ulms_core::arguments::find_addresses;
use ulms_core::reach::{Integer, find_disguised};
use ulms_core::small_list::SmallList;
use ulms_core::tables::Position;

use crate::blocks;
use crate::kernels::{self, Kernel};
use crate::work::{Launch, Word};

/// Linux and the driver map memory here, and few numbers are so large.
const USUAL_ADDRESSES: Range<u64> = 1 << 46..1 << 47;

/// `None` if the driver does not know the kernel.
///
/// # Safety
/// `parameters` and `extra` are as `cuLaunchKernel` requires.
pub unsafe fn read_launch(
    handle: CUfunction,
    parameters: *mut *mut c_void,
    extra: *mut *mut c_void,
) -> Option<Launch> {
    let kernel = kernels::find(handle)?;
    let (mut words, mut integers, mut pointers) = Default::default();
    let mut found = Found {
        words: &mut words,
        integers: &mut integers,
        pointers: &mut pointers,
        window: blocks::window(),
    };
    let packed = match parameters.is_null() {
        // SAFETY: the caller's.
        true => unsafe { packed_arguments(extra) }.0,
        false => &[],
    };
    // A narrower one can hold no address or, in a custom kernel, offset.
    let least_bytes = if kernel.is_custom { 4 } else { 8 };
    let places = kernel.parameters.iter().enumerate();
    for (index, place) in places.filter(|(_, it)| it.len() >= least_bytes) {
        let bytes = match parameters.is_null() {
            true => (packed.get(place.start..))
                .map_or(&[][..], |rest| &rest[..place.len().min(rest.len())]),
            // SAFETY: the array has an entry for each parameter, which the driver is about to read.
            false => unsafe { bytes_at(*parameters.add(index), place.len()) },
        };
        found.add_addresses(bytes, place.start);
        if kernel.is_custom {
            found.add_the_rest(bytes, place.start);
        }
    }
    Some(Launch {
        kernel,
        words,
        integers,
        pointers,
        collective: None,
    })
}

/// The fields of a [`Launch`].
struct Found<'a> {
    words: &'a mut SmallList<Word, 32>,
    integers: &'a mut Vec<Integer>,
    pointers: &'a mut Vec<u64>,
    window: Range<u64>,
}

impl Found<'_> {
    #[inline]
    fn add_addresses(&mut self, bytes: &[u8], offset: usize) {
        find_addresses(bytes, offset as u64, &self.window, |within, address| {
            self.words.push(word(offset + within, address))
        });
    }

    fn add_the_rest(&mut self, bytes: &[u8], offset: usize) {
        find_disguised(bytes, offset as u64, &self.window, |within, address| {
            if blocks::is_near_allocation(address) {
                self.words.push(word(offset + within, address));
            }
        });
        let wide = (bytes.as_chunks().0.iter()).map(|it| i64::from_le_bytes(*it));
        // A parameter of eight bytes is one number, and a larger one a structure of any.
        let halves = if bytes.len() == 8 { &[] } else { bytes };
        let narrow = (halves.as_chunks().0.iter()).map(|it| i32::from_le_bytes(*it).into());
        // The two widths get odd and even keys.
        let keys = |first: usize, width: usize| (2 * offset + first..).step_by(2 * width);
        let all = (wide.zip(keys(0, 8))).chain(narrow.zip(keys(1, 4)));
        let nonzero = all.filter(|(value, _)| *value != 0);
        self.integers.reserve(bytes.len() / 8 + halves.len() / 4);
        self.integers.extend(nonzero.map(|(value, key)| Integer {
            key: key as u32,
            value,
        }));
        let whole = bytes.try_into().ok().map(u64::from_le_bytes);
        (self.pointers).extend(whole.filter(|it| USUAL_ADDRESSES.contains(it)));
    }
}

fn word(offset: usize, address: u64) -> Word {
    Word {
        position: (offset / 8) as Position,
        address,
    }
}

/// # Safety
/// `start` is null, or has that many bytes for as long as the call lasts.
unsafe fn bytes_at<'a>(start: *const c_void, bytes: usize) -> &'a [u8] {
    match start.is_null() {
        true => &[],
        // SAFETY: the caller's.
        false => unsafe { std::slice::from_raw_parts(start.cast(), bytes) },
    }
}

/// Also says whether the list holds nothing else.
///
/// # Safety
/// `extra` is null, or a list of keys and values that ends in `CU_LAUNCH_PARAM_END`.
unsafe fn packed_arguments<'a>(mut extra: *mut *mut c_void) -> (&'a [u8], bool) {
    let (mut start, mut bytes) = (std::ptr::null_mut(), 0);
    // SAFETY: each of these two keys has a value after it, the size being given by address.
    unsafe {
        while let Some(key) = extra.as_ref() {
            match u32::try_from(*key as usize) {
                Ok(CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT) => start = *extra.add(1),
                Ok(CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT) => {
                    bytes = (*extra.add(1)).cast::<usize>().as_ref().map_or(0, |it| *it);
                }
                _ => break,
            }
            extra = extra.add(2);
        }
        let is_all = extra.as_ref().is_none_or(|key| key.is_null());
        (bytes_at(start, bytes), is_all)
    }
}

/// A launch's arguments, kept beyond its call.
pub struct Copied {
    /// Each at the offset of its parameter.
    bytes: Vec<u8>,
    /// They came in one buffer.
    is_packed: bool,
}

impl Copied {
    /// `None` if the driver may refuse them, or find more in them.
    ///
    /// # Safety
    /// `parameters` and `extra` are as `cuLaunchKernel` requires for `kernel`.
    #[inline]
    pub unsafe fn of(
        kernel: &Kernel,
        parameters: *mut *mut c_void,
        extra: *mut *mut c_void,
    ) -> Option<Self> {
        let (places, is_packed) = (&kernel.parameters, parameters.is_null());
        let length = places.last().map_or(0, |last| last.end);
        if is_packed {
            // SAFETY: the caller's.
            let (packed, is_all) = unsafe { packed_arguments(extra) };
            let bytes = (is_all && packed.len() >= length).then(|| packed.into())?;
            return Some(Self { bytes, is_packed });
        }
        let mut bytes = extra.is_null().then(|| Vec::with_capacity(length))?;
        for (index, place) in places.iter().enumerate() {
            (bytes.len() <= place.start).then(|| bytes.resize(place.start, 0))?;
            // SAFETY: the array has an entry for each parameter.
            bytes.extend_from_slice(unsafe { bytes_at(*parameters.add(index), place.len()) });
            (bytes.len() == place.end).then_some(())?;
        }
        Some(Self { bytes, is_packed })
    }

    /// The size of their one buffer, if they came in one.
    pub fn packed_bytes(&self) -> Option<usize> {
        self.is_packed.then_some(self.bytes.len())
    }

    /// Gives `launch` the `parameters` and `extra` that they were copied from, in effect.
    pub fn pass<T>(
        &self,
        kernel: &Kernel,
        launch: impl FnOnce(*mut *mut c_void, *mut *mut c_void) -> T,
    ) -> T {
        let at = |offset| self.bytes.as_ptr().wrapping_add(offset) as *mut c_void;
        let length = self.bytes.len();
        if !self.is_packed {
            let places = kernel.parameters.iter();
            let pointers: SmallList<_, 32> = places.map(|it| at(it.start)).collect();
            return launch(pointers.as_ptr().cast_mut(), null_mut());
        }
        let mut extra = [
            CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT as _,
            at(0),
            CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT as _,
            &raw const length as _,
            null_mut(),
        ];
        match length {
            0 => launch(null_mut(), null_mut()),
            _ => launch(null_mut(), extra.as_mut_ptr()),
        }
    }
}
