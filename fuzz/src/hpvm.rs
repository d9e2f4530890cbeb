//! Sequences of HPVM runtime calls, right and wrong, against plain models. Kernels run on the
//! machine's OpenCL device.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::{CString, c_void};
use std::ptr;

use arbitrary::{Arbitrary, Unstructured};
use ulms_hpvm_runtime::stream::{self, Buffer, Role};
use ulms_hpvm_runtime::timers::{SharedSet, TimerId, TimerSet};
use ulms_hpvm_runtime::{depth_stack, memory, opencl};

/// Too few to fill a buffer, which would block this one thread.
const MOST_CALLS: usize = 400;
const OBJECT_BYTES: usize = 1024;

#[derive(Arbitrary)]
enum Call {
    Depth(DepthCall),
    Object { second: bool, call: ObjectCall },
    Stream(StreamCall),
    Timer { add: bool, label: u8, id: i8 },
}

#[derive(Arbitrary)]
enum DepthCall {
    Push { dimensions: u8, base: u64 },
    Pop,
    Ask { level: u8, dimension: u8 },
}

/// Sizes are in units of four bytes.
#[derive(Arbitrary)]
enum ObjectCall {
    Track(u8),
    Untrack,
    Request(u8),
    WriteOnHost(u8),
    Increment { size: u8, is_input: bool },
}

#[derive(Arbitrary)]
enum StreamCall {
    AddPort { port: u8, size: u8 },
    Push(u8),
    Pop,
    Wait,
    Restart,
}

/// Panics if the runtime and a model disagree.
pub fn check(input: &[u8]) {
    let calls = Unstructured::new(input).arbitrary_take_rest_iter::<Call>();
    let mut frames = Vec::new();
    let mut objects = [Object::new(), Object::new()];
    let mut graph = Stream::new();
    let mut set = TimerSet::default();
    // SAFETY: `set` is initialised, and outlives every use.
    let mut timers = || unsafe { SharedSet::new(&mut set) };
    for call in calls.into_iter().flatten().flatten().take(MOST_CALLS) {
        match call {
            Call::Depth(call) => depth(&mut frames, call),
            Call::Object { second, call } => objects[usize::from(second)].apply(call),
            Call::Stream(call) => graph.apply(call),
            Call::Timer { add, label, id } => {
                let label = [None, Some(c""), Some(c"a"), Some(c"b")][usize::from(label % 4)];
                let outcome = match add {
                    true => timers().add_subtimer(label, TimerId(id.into())),
                    false => timers().switch(label, TimerId(id.into())),
                };
                assert_eq!(
                    outcome.is_ok(),
                    (0..24).contains(&id) && (label.is_some() || !add)
                );
            }
        }
    }
    while !frames.is_empty() {
        depth(&mut frames, DepthCall::Pop);
    }
    objects
        .iter_mut()
        .for_each(|object| object.apply(ObjectCall::Untrack));
    stream::free(graph.handle).unwrap();
    timers().destroy().unwrap();
}

/// Makes each call as its export does: the quick way if it can, and else the full one.
fn depth(frames: &mut Vec<(u32, u64)>, call: DepthCall) {
    match call {
        DepthCall::Push { dimensions, base } => {
            let dimensions = u32::from(dimensions % 5);
            let positions = [0, 1, 2].map(|axis| (base ^ axis, !base ^ axis));
            let pushed = depth_stack::push_quickly(dimensions, positions)
                .or_else(|| depth_stack::push(dimensions, positions).ok());
            assert_eq!(pushed.is_some(), dimensions <= 3);
            frames.extend(pushed.map(|()| (dimensions, base)));
        }
        DepthCall::Pop => {
            let popped = depth_stack::pop_quickly().or_else(|| depth_stack::pop().ok());
            assert_eq!(popped.is_some(), frames.pop().is_some());
        }
        DepthCall::Ask { level, dimension } => {
            let (level, axis) = (u32::from(level), u32::from(dimension % 5));
            let found = depth_stack::position_quickly(level, axis)
                .or_else(|| depth_stack::position(level, axis).ok());
            let frame = frames.iter().rev().nth(level as usize);
            let frame = frame.filter(|(dimensions, _)| axis <= *dimensions);
            let expected = frame.map(|(_, base)| match u64::from(axis) {
                3 => (0, 0),
                axis => (base ^ axis, !base ^ axis),
            });
            assert_eq!(found.map(|found| (found.limit, found.instance)), expected);
        }
    }
}

struct Object {
    memory: Vec<u8>,
    expected: Vec<u8>,
    tracked_size: Option<usize>,
    on_device: Vec<u8>,
}

thread_local! {
    static INCREMENT: *mut c_void = {
        let path = CString::new(concat!(env!("CARGO_MANIFEST_DIR"), "/src/hpvm.cl")).unwrap();
        // SAFETY: the handler that is put back is the one that was there. PoCL replaces
        // libFuzzer's, which is what saves a failing input.
        unsafe {
            let mut on_abort = std::mem::zeroed();
            libc::sigaction(libc::SIGABRT, ptr::null(), &mut on_abort);
            let kernel = opencl::launch(Some(&path), Some(c"increment")).unwrap();
            libc::sigaction(libc::SIGABRT, &on_abort, ptr::null_mut());
            kernel
        }
    };
}

impl Object {
    fn new() -> Self {
        Self {
            memory: vec![0; OBJECT_BYTES],
            expected: vec![0; OBJECT_BYTES],
            tracked_size: None,
            on_device: Vec::new(),
        }
    }

    fn apply(&mut self, call: ObjectCall) {
        let host = self.memory.as_mut_ptr().cast();
        let bytes = |size: u8| usize::from(size) * 4;
        match call {
            ObjectCall::Track(size) => {
                memory::track(host, bytes(size)).unwrap();
                self.tracked_size.get_or_insert(bytes(size));
            }
            ObjectCall::Untrack => {
                if self.tracked_size.take().is_some() {
                    memory::untrack(host).unwrap();
                }
                self.on_device.clear();
            }
            ObjectCall::Request(size) => {
                // SAFETY: no size exceeds the object's.
                let slowly = || unsafe { memory::request(host, bytes(size)) }.ok();
                let returned = memory::request_quickly(host).or_else(slowly);
                assert_eq!(returned, self.tracked_size.map(|_| host));
                let limit = self.tracked_size.unwrap_or(0).max(bytes(size));
                self.on_device.truncate(limit);
                self.expected[..self.on_device.len()].swap_with_slice(&mut self.on_device);
                self.on_device.clear();
            }
            ObjectCall::WriteOnHost(value) => {
                self.memory.fill(value);
                self.expected.fill(value);
            }
            ObjectCall::Increment { size, is_input } => self.increment(bytes(size), is_input),
        }
        assert_eq!(self.memory, self.expected);
    }

    fn increment(&mut self, size: usize, is_input: bool) {
        let (kernel, host) = (INCREMENT.with(|kernel| *kernel), self.memory.as_mut_ptr());
        // SAFETY: no size exceeds the object's.
        let bound = unsafe { opencl::set_pointer(kernel, host.cast(), 0, size, is_input) };
        assert_eq!(bound.is_ok(), self.tracked_size.is_some() && size > 0);
        if bound.is_ok() {
            // SAFETY: there is one size of each kind. A fixed group size spares PoCL a build each time.
            unsafe { opencl::execute(kernel, 1, &4, &size) }.unwrap();
            let added = self
                .expected
                .get(self.on_device.len()..size)
                .unwrap_or_default();
            (self.on_device).extend(added.iter().map(|&byte| if is_input { byte } else { 0 }));
            for byte in &mut self.on_device[..size] {
                *byte = byte.wrapping_add(1);
            }
        }
    }
}

/// A graph whose stages this thread plays: each input buffer is copied to an output of its own.
struct Stream {
    handle: *mut c_void,
    sizes: BTreeMap<u8, usize>,
    /// Each with its port and the size of its output.
    stages: Vec<(u8, usize, [*const Buffer; 2])>,
    results: VecDeque<Vec<u8>>,
    ended: bool,
}

impl Stream {
    fn new() -> Self {
        extern "C" fn set_up(_: *mut c_void, _: *mut c_void) {}
        Self {
            // SAFETY: `set_up` does nothing.
            handle: unsafe { stream::launch(Some(set_up), ptr::null_mut()) }.unwrap(),
            sizes: BTreeMap::new(),
            stages: Vec::new(),
            results: VecDeque::new(),
            ended: false,
        }
    }

    fn apply(&mut self, call: StreamCall) {
        match call {
            StreamCall::AddPort { port, size } if self.results.is_empty() && !self.ended => {
                let size = usize::from(size % 10);
                let roles = [Role::Input { port: port.into() }, Role::Output];
                match roles.map(|role| stream::add_buffer(self.handle, role, size as u64)) {
                    [Ok(input), Ok(output)] if size <= 8 => {
                        self.sizes.insert(port, size);
                        self.stages.push((port, size, [input, output]));
                    }
                    refused => assert!(size > 8 && refused.iter().all(Result::is_err)),
                }
            }
            StreamCall::Push(first) if !self.stages.is_empty() => self.push(first),
            StreamCall::Pop if self.ended || !self.results.is_empty() => {
                let (block, expected) = (stream::pop(self.handle), self.results.pop_front());
                assert_eq!(block.is_ok(), expected.is_some());
                if let (Ok(block), Some(expected)) = (block, expected) {
                    // SAFETY: the block is from `malloc`, and holds every output's bytes.
                    unsafe {
                        assert_eq!(
                            std::slice::from_raw_parts(block.cast::<u8>(), expected.len()),
                            expected
                        );
                        libc::free(block);
                    }
                }
            }
            StreamCall::Wait => {
                stream::wait(self.handle).unwrap();
                self.ended = true;
            }
            StreamCall::Restart => {
                stream::free(self.handle).unwrap();
                assert!(stream::pop(self.handle).is_err());
                *self = Self::new();
            }
            _ => {}
        }
    }

    fn push(&mut self, first: u8) {
        let counting = (0..=u8::MAX).cycle().skip(first.into());
        let mut item: Vec<u8> = counting.take(self.sizes.values().sum()).collect();
        // SAFETY: the item holds every port.
        let pushed = unsafe { stream::push(self.handle, item.as_mut_ptr().cast()) };
        assert_eq!(pushed.is_err(), self.ended);
        if self.ended {
            return;
        }
        let mut result = Vec::new();
        for &(port, size, [input, output]) in &self.stages {
            // SAFETY: buffers live until the wait.
            unsafe { (*output).push((*input).pop()) };
            let offset = self.sizes.range(..port).map(|(_, size)| size).sum();
            let field = item.iter().skip(offset).take(self.sizes[&port]);
            result.extend(field.chain(std::iter::repeat(&0)).take(size));
        }
        self.results.push_back(result);
    }
}
