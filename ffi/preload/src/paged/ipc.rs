//! Sending an allocation to another process.
//!
//! The driver's `cuIpc` calls refuse mapped memory, which can be shared only as one file descriptor a
//! frame. So our handle names a socket, from which a process of the same user fetches those.

use std::collections::BTreeMap;
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

use cuda_sys_shim::cuda::*;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, SendAncillaryBuffer, SendAncillaryMessage,
};
use ulms_core::paging::pages_of;

use super::allocations::Description;
use super::foreign::Foreign;
use super::gpu;
use super::memory::{self, Memory};
use super::space::Anchor;
use crate::driver::{self, Context, RelaxedCapture, Result, output};
use crate::runtime;

const MAGIC: u64 = u64::from_le_bytes(*b"ulms-ipc");
/// How long either side waits for the other.
const TIMEOUT: Option<Duration> = Some(Duration::from_secs(60));
/// Between attempts to accept, as when the process has no descriptor left.
const RETRY_PAUSE: Duration = Duration::from_millis(50);

/// The reservations of imported allocations, by the address that the program was given.
static IMPORTS: Mutex<BTreeMap<u64, (Range<u64>, Context)>> = Mutex::new(BTreeMap::new());

/// What the 64 bytes of a handle hold.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Export {
    magic: u64,
    /// Random, and the name of the exporter's socket.
    server: [u64; 2],
    id: u64,
    start: u64,
    end: u64,
    page_bytes: u64,
    unused: u64,
}

impl Export {
    /// `None` for a handle of the driver's.
    pub fn from_handle(handle: &CUipcMemHandle) -> Option<Self> {
        // SAFETY: both are 64 bytes, and any bytes are valid integers.
        let export: Self = unsafe { std::mem::transmute(*handle) };
        (export.magic == MAGIC && export.page_bytes.is_power_of_two() && export.start < export.end)
            .then_some(export)
    }

    fn pages(&self) -> impl Iterator<Item = u64> + use<> {
        pages_of(&(self.start..self.end), self.page_bytes)
    }
}

fn socket_address([high, low]: [u64; 2]) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("ulms-{high:016x}{low:016x}"))
}

pub fn export(memory: &Description) -> Result<CUipcMemHandle> {
    static SERVER: LazyLock<io::Result<[u64; 2]>> = LazyLock::new(start_server);
    // Like the driver, this serves only what `cuMemAlloc` gave.
    memory.context.ok_or(CUDA_ERROR_INVALID_VALUE)?;
    let device = &gpu::get(memory.device)?.device;
    if !device.tiers.kind_of_frames().is_exportable {
        log!(
            Warn,
            "this driver cannot send paged memory to another process"
        );
        return Err(CUDA_ERROR_NOT_SUPPORTED);
    }
    let server = *SERVER.as_ref().map_err(|error| {
        log!(Error, "cannot open a socket for sharing memory: {error}");
        CUDA_ERROR_OPERATING_SYSTEM
    })?;
    super::anchor(Anchor::UntilFreed, memory.range.clone())?;
    let Range { start, end } = memory.range;
    let page_bytes = device.page_bytes;
    let export = Export {
        magic: MAGIC,
        server,
        id: memory.id,
        start,
        end,
        page_bytes,
        unused: 0,
    };
    export.pages().try_for_each(|page| frame_at(page).map(drop)).inspect_err(|_| {
        log!(Warn, "memory that is sent to other processes must stay on the GPU, and the budget has no room for it");
    })?;
    // SAFETY: both are 64 bytes of integers.
    Ok(unsafe { std::mem::transmute::<Export, CUipcMemHandle>(export) })
}

fn frame_at(page: u64) -> Result<Memory> {
    let device = &gpu::at(page)?.device;
    let control = device.lock();
    let is_resident = control.engine.is_resident(&(page..page + 1));
    let frame = control.engine.location(page).filter(|_| is_resident);
    drop(control);
    device
        .tiers
        .memory(frame.ok_or(CUDA_ERROR_OUT_OF_MEMORY)?.extent)
}

fn start_server() -> io::Result<[u64; 2]> {
    let mut name = [0; 16];
    rustix::rand::getrandom(&mut name, rustix::rand::GetRandomFlags::empty())?;
    let name = u128::from_le_bytes(name);
    let server = [(name >> 64) as u64, name as u64];
    let listener = UnixListener::bind_addr(&socket_address(server)?)?;
    let serve = move || {
        let _relaxed = RelaxedCapture::begin();
        // The program may close the descriptor, and then its number is no longer ours.
        let listener = ManuallyDrop::new(listener);
        loop {
            match listener.accept().map_err(|error| error.raw_os_error()) {
                // An importer that gets no answer reports the error.
                Ok((client, _)) => drop(runtime::guard(Ok(()), || answer(client))),
                Err(Some(libc::EBADF | libc::ENOTSOCK | libc::EINVAL)) => return,
                Err(_) => std::thread::sleep(RETRY_PAUSE),
            }
        }
    };
    crate::signals::without_signals(|| {
        std::thread::Builder::new()
            .name("ulms-export".into())
            .spawn(serve)
    })?;
    Ok(server)
}

fn check_peer(socket: &UnixStream) -> io::Result<()> {
    socket.set_read_timeout(TIMEOUT)?;
    socket.set_write_timeout(TIMEOUT)?;
    let is_same_user = net::sockopt::socket_peercred(socket)?.uid == rustix::process::geteuid();
    is_same_user
        .then_some(())
        .ok_or(io::ErrorKind::PermissionDenied.into())
}

/// A request is an allocation's identifier and start. The answer is one descriptor for each page.
fn answer(mut client: UnixStream) -> io::Result<()> {
    check_peer(&client)?;
    let mut request = [[0; 8]; 2];
    client.read_exact(request.as_flattened_mut())?;
    let [id, start] = request.map(u64::from_le_bytes);
    let gpu = gpu::at(start).map_err(|_| io::ErrorKind::NotFound)?;
    let is_exported = |it: &Description| {
        it.id == id
            && runtime::lock(&gpu.space)
                .anchors
                .has(Anchor::UntilFreed, &it.range)
    };
    let memory = super::describe(start).filter(is_exported);
    let range = memory.ok_or(io::ErrorKind::NotFound)?.range;
    for page in pages_of(&range, gpu.device.page_bytes) {
        let descriptor = descriptor_of(page).map_err(|_| io::ErrorKind::NotFound)?;
        let (descriptors, mut space) = (
            [descriptor.as_fd()],
            [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))],
        );
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&descriptors));
        rustix::io::retry_on_intr(|| {
            net::sendmsg(
                &client,
                &[IoSlice::new(&[0])],
                &mut control,
                net::SendFlags::NOSIGNAL,
            )
        })?;
    }
    Ok(())
}

fn descriptor_of(page: u64) -> Result<OwnedFd> {
    let frame = frame_at(page)?;
    let kind = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    // SAFETY: this kind of handle is an `int`, which the driver opens for us to own.
    unsafe {
        output::<i32>(|raw| cuMemExportToShareableHandle(raw.cast(), frame.0, kind, 0))
            .map(|raw| OwnedFd::from_raw_fd(raw))
    }
}

fn connect(export: &Export) -> io::Result<UnixStream> {
    let mut server = UnixStream::connect_addr(&socket_address(export.server)?)?;
    check_peer(&server)?;
    server.write_all(
        [export.id, export.start]
            .map(u64::to_le_bytes)
            .as_flattened(),
    )?;
    Ok(server)
}

fn receive(server: &UnixStream) -> io::Result<OwnedFd> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = net::RecvFlags::CMSG_CLOEXEC;
    rustix::io::retry_on_intr(|| {
        net::recvmsg(
            server,
            &mut [IoSliceMut::new(&mut [0])],
            &mut control,
            flags,
        )
    })?;
    let mut descriptors = control.drain().filter_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    descriptors
        .next()
        .ok_or_else(|| io::Error::other("the exporter no longer has it"))
}

pub fn import(export: &Export, context: Context) -> Result<u64> {
    let _relaxed = RelaxedCapture::begin();
    let unreachable = |error: io::Error| {
        log!(Warn, "cannot open another process's memory: {error}");
        CUDA_ERROR_INVALID_HANDLE
    };
    let server = connect(export).map_err(unreachable)?;
    let (access, page_bytes) = ([driver::access_for(context.device()?)], export.page_bytes);
    let bytes = export.end.next_multiple_of(page_bytes) - (export.start & !(page_bytes - 1));
    // SAFETY: `output` supplies the only pointer.
    let base = output(|base| unsafe {
        cuMemAddressReserve(base, bytes as usize, page_bytes as usize, 0, 0)
    })?;
    for at in (base..base + bytes).step_by(page_bytes as usize) {
        let mapped = receive(&server)
            .map_err(unreachable)
            .and_then(|descriptor| {
                let (raw, kind) = (
                    descriptor.as_raw_fd() as usize,
                    CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                );
                // SAFETY: for this kind of handle the driver takes the descriptor in place of a pointer.
                let frame = Memory(output(|frame| unsafe {
                    cuMemImportFromShareableHandle(frame, raw as _, kind)
                })?);
                let mapped = frame.map_for(at, page_bytes, &access);
                frame.release();
                mapped
            });
        mapped.inspect_err(|_| _ = unreserve(&(base..base + bytes), at - base))?;
    }
    let start = base + export.start % page_bytes;
    super::add_foreign(
        start..start + (export.end - export.start),
        Foreign::Device,
        context,
    );
    runtime::lock(&IMPORTS).insert(start, (base..base + bytes, context));
    Ok(start)
}

/// `None` if the address is not that of an import of ours.
pub fn close(start: u64) -> Option<Result> {
    let (reserved, _) = runtime::lock(&IMPORTS).get(&start)?.clone();
    Some(
        Context::current()
            .and_then(Context::synchronize)
            .and_then(|()| {
                runtime::lock(&IMPORTS)
                    .remove(&start)
                    .ok_or(CUDA_ERROR_INVALID_VALUE)?;
                super::remove_foreign(start);
                unreserve(&reserved, reserved.end - reserved.start)
            }),
    )
}

/// Like the driver's, our imports end with their context.
pub fn forget_context(context: Context) {
    runtime::lock(&IMPORTS).retain(|_, (reserved, owner)| {
        *owner != context || unreserve(reserved, reserved.end - reserved.start).is_err()
    });
}

fn unreserve(reserved: &Range<u64>, mapped_bytes: u64) -> Result {
    if mapped_bytes > 0 {
        memory::unmap(reserved.start, mapped_bytes)?;
    }
    // SAFETY: our own reservation, now empty.
    unsafe { cuMemAddressFree(reserved.start, (reserved.end - reserved.start) as usize) }.check()
}
