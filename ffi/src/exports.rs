//! The 47 symbols of HPVM's runtime. Each one's comment goes into the header.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;

use cuda_sys_shim::opencl::{cl_context, cl_mem};
use ulms_hpvm_runtime::cpu::{self, Routine};
use ulms_hpvm_runtime::stream::{self, Buffer, Role, Setup};
use ulms_hpvm_runtime::timers::{self, SharedSet, Timer, TimerId, TimerSet};
use ulms_hpvm_runtime::{depth_stack, guard, memory, opencl};

use crate::types::{Flag, Target, text};

/// An export that runs once for each pixel also has a `quickly` expression, which is tried first.
/// It cannot panic, so it needs neither the guard nor a stack frame.
macro_rules! exports {
    ($(
        $(#[doc = $doc:literal])+
        fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? = $body:expr
            $(, quickly $quick:expr)?;
    )*) => {
        $(
            $(#[doc = $doc])+
            #[unsafe(no_mangle)]
            #[allow(unused_unsafe)]
            unsafe extern "C" fn $name($($argument: $type),*) $(-> $result)? {
                $(#[inline(never)] #[doc = concat!("Kept out of ", stringify!($quick))])?
                extern "C" fn guarded($($argument: $type),*) $(-> $result)? {
                    // SAFETY: the C caller keeps the header's contract, which is the callee's.
                    guard(stringify!($name), || unsafe { $body })
                }
                $(
                // SAFETY: as above.
                if let Some(result) = unsafe { $quick } {
                    return result;
                })?
                guarded($($argument),*)
            }
        )*

        #[cfg(test)]
        #[allow(unused_parens)]
        pub(crate) fn functions() -> Vec<crate::interface::Function> {
            use crate::interface::{Function, Spelled};
            vec![$(Function {
                name: stringify!($name),
                comment: &[$($doc),+],
                arguments: &[$((stringify!($argument), <$type>::SPELLING)),*],
                result: <($($result)?)>::SPELLING,
            }),*]
        }
    };
}

type Pointer = *mut c_void;

exports! {
    /// Enters one instance of a node with `dims` dimensions, on this thread's depth stack.
    fn llvm_hpvm_cpu_dstack_push(
        dims: u32, limit_x: u64, x: u64, limit_y: u64, y: u64, limit_z: u64, z: u64
    ) = depth_stack::push(dims, [(limit_x, x), (limit_y, y), (limit_z, z)]),
        quickly depth_stack::push_quickly(dims, [(limit_x, x), (limit_y, y), (limit_z, z)]);
    /// Leaves the innermost instance.
    fn llvm_hpvm_cpu_dstack_pop() = depth_stack::pop(), quickly depth_stack::pop_quickly();
    /// How many instances the node `level` levels out has in dimension `dim`.
    fn llvm_hpvm_cpu_getDimLimit(level: u32, dim: u32) -> u64 =
        depth_stack::position(level, dim).map(|position| position.limit),
        quickly depth_stack::position_quickly(level, dim).map(|position| position.limit);
    /// Which instance of the node `level` levels out is running, in dimension `dim`.
    fn llvm_hpvm_cpu_getDimInstance(level: u32, dim: u32) -> u64 =
        depth_stack::position(level, dim).map(|position| position.instance),
        quickly depth_stack::position_quickly(level, dim).map(|position| position.instance);

    /// Starts tracking the object at `host`. Does nothing if it is tracked already.
    fn llvm_hpvm_track_mem(host: Pointer, size: usize) = memory::track(host, size);
    /// Stops tracking an object, and discards its data on the device.
    fn llvm_hpvm_untrack_mem(host: Pointer) = memory::untrack(host);
    /// Brings a tracked object's data back to `host`, and returns `host`.
    fn llvm_hpvm_request_mem(host: Pointer, size: usize) -> Pointer =
        memory::request(host, size), quickly memory::request_quickly(host);
    /// The same, for an input of a CPU leaf.
    fn llvm_hpvm_cpu_argument_ptr(host: Pointer, size: usize) -> Pointer =
        memory::request(host, size), quickly memory::request_quickly(host);

    /// Runs `root(args)` to its end, and returns a handle to wait on.
    fn llvm_hpvm_cpu_launch(root: Option<Routine>, args: Pointer) -> Pointer =
        cpu::launch(root, args);
    /// Ends a plain graph.
    fn llvm_hpvm_cpu_wait(graph: Pointer) = cpu::wait(graph);

    /// Opens the OpenCL device and returns its `cl_context`. Every target gets the same device.
    fn llvm_hpvm_ocl_initContext(_target: Target) -> cl_context = opencl::init_context();
    /// Returns a handle on the kernel `name` in the OpenCL C source `file`.
    fn llvm_hpvm_ocl_launch(file: *const c_char, name: *const c_char) -> Pointer =
        opencl::launch(text(file), text(name));
    /// Copies `size` bytes at `value` into an argument.
    fn llvm_hpvm_ocl_argument_scalar(kernel: Pointer, value: Pointer, index: c_int, size: usize) =
        opencl::set_scalar(kernel, value, index, size);
    /// Makes an argument a local array of `size` bytes.
    fn llvm_hpvm_ocl_argument_shared(kernel: Pointer, index: c_int, size: usize) =
        opencl::set_shared(kernel, index, size);
    /// Puts a tracked object on the device and makes it an argument. Returns its `cl_mem`.
    /// Only an input is uploaded. Any object may be written, and is copied back on request.
    fn llvm_hpvm_ocl_argument_ptr(
        kernel: Pointer, host: Pointer, index: c_int, size: usize, is_input: Flag, _is_output: Flag
    ) -> cl_mem = opencl::set_pointer(kernel, host, index, size, is_input.is_set());
    /// Makes an argument a buffer for one field of the result. The handle owns it.
    fn llvm_hpvm_ocl_output_ptr(kernel: Pointer, index: c_int, size: usize) -> cl_mem =
        opencl::set_output(kernel, index, size);
    /// Runs the kernel over `global` work items. `local` may be null. Returns null.
    fn llvm_hpvm_ocl_executeNode(
        kernel: Pointer, dims: u32, local: *const usize, global: *const usize
    ) -> Pointer = opencl::execute(kernel, dims, local, global).map(|()| ptr::null_mut());
    /// Returns once the kernel has finished.
    fn llvm_hpvm_ocl_wait(kernel: Pointer) = opencl::wait(kernel);
    /// Reads `device` into `host` and returns it. With a null `host`, returns a block that the
    /// handle owns: read it before the kernel next runs, and do not free it.
    fn llvm_hpvm_ocl_getOutput(
        kernel: Pointer, host: Pointer, device: cl_mem, size: usize
    ) -> Pointer = opencl::read_output(kernel, host, device, size);
    /// Does nothing: an object stays on the device until it is requested or untracked.
    fn llvm_hpvm_ocl_free(_device: cl_mem) = Ok(());
    /// Frees a kernel's handle, and prints the time spent in transfers and kernels so far.
    fn llvm_hpvm_ocl_clearContext(kernel: Pointer) = opencl::clear(kernel);

    /// Makes a streaming graph, calls `setup(args, graph)`, and returns the graph.
    fn llvm_hpvm_streamLaunch(setup: Option<Setup>, args: Pointer) -> Pointer =
        stream::launch(setup, args);
    /// Sends one item. `args` holds the streamed ports, packed in port order.
    fn llvm_hpvm_streamPush(graph: Pointer, args: Pointer) = stream::push(graph, args);
    /// Waits for the next result, and returns its packed fields in a block from `malloc`.
    fn llvm_hpvm_streamPop(graph: Pointer) -> Pointer = stream::pop(graph);
    /// Ends the stream, waits for every item, and frees the threads and buffers.
    fn llvm_hpvm_streamWait(graph: Pointer) = stream::wait(graph);
    /// Adds a buffer from the graph's input `port` to a stage. Sizes are at most 8 bytes.
    fn llvm_hpvm_createBindInBuffer(graph: Pointer, size: u64, port: u32) -> *const Buffer =
        stream::add_buffer(graph, Role::Input { port }, size);
    /// Adds a buffer from a stage to the next field of the graph's result.
    fn llvm_hpvm_createBindOutBuffer(graph: Pointer, size: u64) -> *const Buffer =
        stream::add_buffer(graph, Role::Output, size);
    /// Adds a buffer between two stages.
    fn llvm_hpvm_createEdgeBuffer(graph: Pointer, size: u64) -> *const Buffer =
        stream::add_buffer(graph, Role::Edge, size);
    /// Adds a buffer from which a stage reads 0 before each item, and 1 at the end.
    fn llvm_hpvm_createLastInputBuffer(graph: Pointer, size: u64) -> *const Buffer =
        stream::add_buffer(graph, Role::LastFlag, size);
    /// Adds a value to a buffer, waiting for room.
    fn llvm_hpvm_bufferPush(buffer: *const Buffer, value: u64) =
        stream::buffer(buffer.as_ref()).map(|buffer| buffer.push(value));
    /// Takes a buffer's oldest value, waiting for one.
    fn llvm_hpvm_bufferPop(buffer: *const Buffer) -> u64 =
        stream::buffer(buffer.as_ref()).map(Buffer::pop);
    /// Starts `stage(args)` on a thread of the graph.
    fn llvm_hpvm_createThread(graph: Pointer, stage: Option<Routine>, args: Pointer) =
        stream::add_stage(graph, stage, args);
    /// Joins the graph's threads, without telling them to end.
    fn llvm_hpvm_freeThreads(graph: Pointer) = stream::join(graph);
    /// Ends the stream if it is running, and frees all of it, unpopped results too.
    fn llvm_hpvm_freeBuffers(graph: Pointer) = stream::free(graph);

    /// Returns a new timer set from `malloc`.
    fn llvm_hpvm_initializeTimerSet() -> Pointer = SharedSet::allocate();
    /// Switches the set at `*slot` to the category `id`.
    fn llvm_hpvm_switchToTimer(slot: *mut Pointer, id: TimerId) =
        SharedSet::in_slot(slot.as_ref()).and_then(|set| set.switch_if_made(id));
    /// Prints the set at `*slot` under a heading. `name` may be null.
    fn llvm_hpvm_printTimerSet(slot: *mut Pointer, name: *mut c_char) =
        SharedSet::in_slot(slot.as_ref()).and_then(|set| set.print_named(text(name)));

    /// Stops a timer and sets it to zero.
    fn hpvm_ResetTimer(timer: *mut Timer) = timers::present(timer.as_mut()).map(timers::reset),
        quickly timer.as_mut().map(timers::reset);
    /// Starts a timer, unless it is running.
    fn hpvm_StartTimer(timer: *mut Timer) = timers::present(timer.as_mut()).map(timers::start);
    /// Stops a timer, unless it is stopped.
    fn hpvm_StopTimer(timer: *mut Timer) = timers::present(timer.as_mut()).map(timers::stop);
    /// A stopped timer's total, in seconds.
    fn hpvm_GetElapsedTime(timer: *mut Timer) -> f64 =
        timers::present(timer.as_mut()).map(timers::elapsed_seconds),
        quickly timer.as_ref().and_then(timers::elapsed_seconds_quickly);
    /// Sets every timer of a set to zero, and starts its wall clock.
    fn hpvm_InitializeTimerSet(set: *mut TimerSet) = SharedSet::new(set).initialize();
    /// Prints every category and subtimer.
    fn hpvm_PrintTimerSet(set: *mut TimerSet) = SharedSet::new(set).print();
    /// Frees what a set has allocated, but not the set.
    fn hpvm_DestroyTimerSet(set: *mut TimerSet) = SharedSet::new(set).destroy();
    /// Charges the time from now on to the category `id`.
    fn hpvm_SwitchToTimer(set: *mut TimerSet, id: TimerId) = SharedSet::new(set).switch(None, id);
    /// Adds a subtimer, with a copy of `label`, to the category `id`.
    fn hpvm_AddSubTimer(set: *mut TimerSet, label: *mut c_char, id: TimerId) =
        SharedSet::new(set).add_subtimer(text(label), id);
    /// Charges the time from now on to `id`, and to its subtimer `label` if it has one.
    fn hpvm_SwitchToSubTimer(set: *mut TimerSet, label: *mut c_char, id: TimerId) =
        SharedSet::new(set).switch(text(label), id);
}
