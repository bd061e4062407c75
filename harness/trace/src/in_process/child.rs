//! A forked child that has an image in its memory, and takes its signals.
//!
//! The parent may have had other threads, so after the fork nothing here
//! allocates or locks.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::io::{self, BufWriter, Write};
use std::num::NonZeroUsize;
use std::os::unix::net::UnixStream;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::{ptr, slice};

use framecheck_recording::{Arch, Image, Instruction, Memory, Segment};
use libc::ucontext_t;
use nix::errno::Errno;
use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, kill, sigaction};
use nix::unistd::Pid;

use super::wire::{self, Message};
use crate::Error;
use crate::error::Doing;

/// The largest page size in use.
const PAGE: u64 = 0x1_0000;
/// Handlers run on this much stack, the kernel's frame included. A guard page
/// lies beneath it.
const SIGNAL_STACK: usize = 48 << 10;

/// Handles a signal. The first is a `SIGTRAP` from outside the image, whose
/// context it should replace. It returns a message to end the child.
pub(super) type Handler<'a> =
    dyn FnMut(&mut Child<'_>, i32, &mut ucontext_t) -> io::Result<Option<Message>> + 'a;

/// What a handler can use. Only [`fork`] makes one, once the image is mapped.
pub(super) struct Child<'a> {
    image: &'a Image,
    pub out: BufWriter<UnixStream>,
}

/// Keeps the images' addresses free for every child. A 32-bit process that has
/// run for a while would have used them.
static RESERVATION: LazyLock<nix::Result<()>> = LazyLock::new(|| {
    let (start, length) = (Image::ADDRESSES.start, Image::ADDRESSES.end - Image::ADDRESSES.start);
    let found = map(start, length, ProtFlags::PROT_NONE)?;
    if found.addr().get() as u64 == start { Ok(()) } else { Err(Errno::EEXIST) }
});

static STATE: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
type State<'a> = (Child<'a>, &'a mut Handler<'a>);

/// Starts a child that reports to `out`.
pub(super) fn fork<'a>(
    image: &'a Image,
    out: UnixStream,
    handler: &'a mut Handler<'a>,
) -> Result<Pid, Error> {
    if image.process.arch != Arch::HOST {
        return Err(Error::Unsupported(format!(
            "{} code cannot run in an {} process",
            image.process.arch,
            Arch::HOST
        )));
    }
    (*RESERVATION).doing("reserve the addresses of images")?;
    let mut state: State<'a> = (Child { image, out: BufWriter::with_capacity(wire::BUFFER, out) }, handler);
    // The C library's `fork` would go on, in the child, to walk lists that other threads were changing.
    // SAFETY: the child makes only system calls and copies, and never returns.
    let cloned =
        unsafe { libc::syscall(libc::SYS_clone, libc::SIGCHLD as usize, 0usize, 0usize, 0usize, 0usize) };
    match Errno::result(cloned).doing("fork the worker")? {
        child @ 1.. => Ok(Pid::from_raw(child as libc::pid_t)),
        _ => {
            let failure = set_up(image).and_then(|()| {
                STATE.store((&raw mut state).cast(), Ordering::SeqCst);
                // SAFETY: it has no preconditions. An older C library would give the parent's id.
                kill(Pid::from_raw(unsafe { libc::syscall(libc::SYS_getpid) } as i32), Signal::SIGTRAP)
            });
            state.0.finish(&Message::SetUpFailed(failure.err().unwrap_or(Errno::EINTR)))
        }
    }
}

extern "C" fn on_signal(signal: i32, _: *mut libc::siginfo_t, raw: *mut c_void) {
    // SAFETY: `fork` stored a state that lives until the process ends. The
    // process has one thread, and signals are blocked in this handler.
    let (child, handler) = unsafe { &mut *STATE.load(Ordering::SeqCst).cast::<State<'_>>() };
    // SAFETY: the handler is installed with SA_SIGINFO, so `raw` points to a
    // `ucontext_t` that is ours alone until we return.
    let context = unsafe { &mut *raw.cast::<ucontext_t>() };
    match handler(child, signal, context) {
        Ok(None) => {}
        Ok(Some(last)) => child.finish(&last),
        Err(error) => child.finish(&Message::SetUpFailed(Errno::from_raw(error.raw_os_error().unwrap_or(0)))),
    }
}

/// The C library's `mprotect` takes an `int` and passes its whole register on, though the kernel
/// reads a `long`. An optimiser may leave junk in the upper half.
///
/// # Safety
/// Nothing may rely on the pages' old protection.
unsafe fn protect(pages: ptr::NonNull<c_void>, length: usize, protection: ProtFlags) -> nix::Result<()> {
    // SAFETY: the caller vouches for the pages.
    Errno::result(unsafe {
        libc::syscall(libc::SYS_mprotect, pages.as_ptr(), length, protection.bits() as usize)
    })
    .map(drop)
}

fn set_up(image: &Image) -> nix::Result<()> {
    set_pdeathsig(Signal::SIGKILL)?;
    setrlimit(Resource::RLIMIT_CORE, 0, 0)?;
    let data = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
    for (range, protection) in [
        (image.text.range(), data | ProtFlags::PROT_EXEC),
        (image.code.range(), data | ProtFlags::PROT_EXEC),
        (image.data.range(), data),
        (image.heap.range(), data),
        (image.stack.clone(), data),
    ]
    .into_iter()
    .filter(|(range, _)| !range.is_empty())
    {
        let start = range.start / PAGE * PAGE;
        let is_reserved = Image::ADDRESSES.contains(&start) && range.end <= Image::ADDRESSES.end;
        let pages = ptr::NonNull::new(ptr::with_exposed_provenance_mut(start as usize))
            .filter(|_| is_reserved)
            .ok_or(Errno::EFAULT)?;
        // SAFETY: the pages are reserved, so nothing else uses them.
        unsafe { protect(pages, (range.end.next_multiple_of(PAGE) - start) as usize, protection) }?;
    }
    // On the image's stack, a signal frame would overwrite the poison.
    let guard = map(0, 2 * PAGE, data)?;
    // SAFETY: the pages are ours, and nothing uses them.
    unsafe { protect(guard, PAGE as usize, ProtFlags::PROT_NONE) }?;
    let stack = libc::stack_t {
        ss_sp: guard.as_ptr().wrapping_byte_add(PAGE as usize),
        ss_flags: 0,
        ss_size: SIGNAL_STACK,
    };
    // SAFETY: the pages are never unmapped.
    Errno::result(unsafe { libc::sigaltstack(&raw const stack, ptr::null_mut()) })?;
    let action = SigAction::new(SigHandler::SigAction(on_signal), SaFlags::SA_ONSTACK, SigSet::all());
    let signals =
        [Signal::SIGTRAP, Signal::SIGPROF, Signal::SIGSEGV, Signal::SIGBUS, Signal::SIGILL, Signal::SIGFPE];
    for signal in signals {
        // SAFETY: handlers neither allocate nor lock.
        unsafe { sigaction(signal, &action) }?;
    }
    SigSet::from_iter(signals).thread_unblock()
}

fn map(wish: u64, length: u64, protection: ProtFlags) -> nix::Result<ptr::NonNull<c_void>> {
    let length = NonZeroUsize::new(length as usize).ok_or(Errno::EINVAL)?;
    // SAFETY: without MAP_FIXED the address is a wish, so nothing is replaced.
    unsafe { mmap_anonymous(NonZeroUsize::new(wish as usize), length, protection, MapFlags::MAP_PRIVATE) }
}

/// A signal context as the bytes that a profiler would be given.
pub(super) fn bytes_of(context: &mut ucontext_t) -> &mut [u8] {
    let length = std::mem::offset_of!(ucontext_t, uc_mcontext) + size_of::<libc::mcontext_t>();
    // SAFETY: the kernel has written these bytes, and any value is valid in them.
    unsafe { slice::from_raw_parts_mut(ptr::from_mut(context).cast(), length) }
}

impl Child<'_> {
    fn pointer(&self, address: u64, length: usize) -> Option<*mut u8> {
        let (image, end) = (self.image, address.checked_add(length as u64)?);
        let segments = [&image.data, &image.text, &image.heap, &image.code].map(Segment::range);
        (segments.iter().chain([&image.stack]))
            .any(|range| range.start <= address && end <= range.end)
            .then(|| ptr::with_exposed_provenance_mut(address as usize))
    }

    /// The image's own memory, and the way to the parent.
    pub fn memory(&mut self, address: u64, length: usize) -> io::Result<(&mut [u8], &mut impl Write)> {
        let pointer = self.pointer(address, length).ok_or(Errno::EFAULT)?;
        // SAFETY: the range is mapped, the borrow of `self` keeps the slice
        // unique, and the image's code does not run during a handler.
        Ok((unsafe { slice::from_raw_parts_mut(pointer, length) }, &mut self.out))
    }

    /// Copies `segment` into place.
    pub fn load(&mut self, segment: &Segment) -> io::Result<()> {
        self.write(segment.address, &segment.bytes)
    }

    /// Overwrites code or data.
    pub fn write(&mut self, address: u64, bytes: &[u8]) -> io::Result<()> {
        let (target, _) = self.memory(address, bytes.len())?;
        target.copy_from_slice(bytes);
        // x86_64 keeps its instruction cache coherent by itself.
        #[cfg(not(target_arch = "x86_64"))]
        {
            unsafe extern "C" {
                fn __clear_cache(start: *mut u8, end: *mut u8);
            }
            let range = target.as_mut_ptr_range();
            // SAFETY: the range is mapped.
            unsafe { __clear_cache(range.start, range.end) };
        }
        Ok(())
    }

    /// Puts a trap at the start of `instruction`.
    pub fn trap(&mut self, instruction: &Instruction) -> io::Result<()> {
        self.write(instruction.address, Arch::HOST.trap(instruction.thumb))
    }

    fn finish(&mut self, message: &Message) -> ! {
        // If this fails the parent has gone, and nobody is left to tell.
        let _ = wire::send(&mut self.out, message).and_then(|()| self.out.flush());
        // SAFETY: `_exit` has no preconditions.
        unsafe { libc::_exit(0) }
    }
}

impl Memory for Child<'_> {
    fn read(&self, address: u64, buffer: &mut [u8]) -> Option<()> {
        let pointer = self.pointer(address, buffer.len())?;
        // SAFETY: the range is mapped, and no slice of it is in use.
        buffer.copy_from_slice(unsafe { slice::from_raw_parts(pointer, buffer.len()) });
        Some(())
    }
}
