//! The forked worker.
//!
//! Every instruction starts with a trap, except the one that is about to run.
//! Wherever that goes, it meets the next trap, so no decoder is needed and each
//! instruction runs at its true address.
//!
//! The parent may have had other threads, so after the fork nothing here
//! allocates or locks.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::io::{self, BufWriter, Write};
use std::num::NonZeroUsize;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::{ptr, slice};

use framecheck_recording::{Arch, Image, Instruction, Segment};
use nix::errno::Errno;
use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, raise, sigaction};
use nix::unistd::{ForkResult, Pid};

use super::wire::{self, Message};
use super::{Mirror, context};
use crate::Error;
use crate::error::Doing;
use crate::poison::{self, Reaper};

/// The largest page size in use.
const PAGE: u64 = 0x1_0000;
const SIGNAL_STACK: usize = 256 << 10;

static WORKER: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());

struct Worker<'a, 'image> {
    image: &'image Image,
    /// What the parent believes.
    mirror: &'a mut Mirror<'image>,
    out: BufWriter<UnixStream>,
    reaper: Reaper<'image>,
    started: bool,
    /// The instruction that has no trap.
    open: Option<Instruction>,
}

/// Starts a worker that runs `image` and reports to `out`.
pub(super) fn fork<'image>(
    image: &'image Image,
    mirror: &mut Mirror<'image>,
    out: UnixStream,
) -> Result<Pid, Error> {
    if image.process.arch != Arch::HOST {
        return Err(Error::Unsupported(format!(
            "{} code cannot run in an {} process",
            image.process.arch,
            Arch::HOST
        )));
    }
    let out = BufWriter::with_capacity(wire::BUFFER, out);
    let mut worker = Worker { image, mirror, out, reaper: Reaper::new(image), started: false, open: None };
    // SAFETY: the child makes only system calls and copies, and never returns.
    match unsafe { nix::unistd::fork() }.doing("fork the worker")? {
        ForkResult::Parent { child } => Ok(child),
        ForkResult::Child => {
            let failure = worker.set_up().and_then(|()| {
                WORKER.store((&raw mut worker).cast(), Ordering::SeqCst);
                // The handler swaps this context for the image's.
                raise(Signal::SIGTRAP)
            });
            worker.finish(&Message::SetUpFailed(failure.err().unwrap_or(Errno::EINTR)))
        }
    }
}

extern "C" fn on_signal(signal: i32, _: *mut libc::siginfo_t, raw: *mut c_void) {
    // SAFETY: `fork` stored a worker that lives until the process ends. The
    // process has one thread, and signals are blocked in this handler.
    let worker = unsafe { &mut *WORKER.load(Ordering::SeqCst).cast::<Worker<'_, '_>>() };
    // SAFETY: the handler is installed with SA_SIGINFO, so `raw` points to a
    // `ucontext_t` that is ours alone until we return.
    let context = unsafe { &mut *raw.cast::<libc::ucontext_t>() };
    if worker.stop(signal, context).is_err() {
        exit();
    }
}

fn exit() -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(0) }
}

/// Maps zeroed pages over `segment`'s addresses, and copies it in.
fn map(segment: &Segment, extra: ProtFlags) -> nix::Result<()> {
    let start = segment.address / PAGE * PAGE;
    let length = NonZeroUsize::new((segment.range().end.next_multiple_of(PAGE) - start) as usize)
        .ok_or(Errno::EINVAL)?;
    let protection = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE | extra;
    // SAFETY: without MAP_FIXED the address is a wish, so nothing is replaced.
    let pages = unsafe {
        mmap_anonymous(NonZeroUsize::new(start as usize), length, protection, MapFlags::MAP_PRIVATE)
    }?;
    if pages.addr().get() as u64 != start {
        return Err(Errno::EEXIST);
    }
    // SAFETY: just mapped.
    unsafe { mapped(segment.address, segment.bytes.len()) }.copy_from_slice(&segment.bytes);
    Ok(())
}

/// The image's own memory.
///
/// # Safety
/// The range must lie in a mapped segment, and no other slice of it be in use.
unsafe fn mapped<'a>(address: u64, length: usize) -> &'a mut [u8] {
    // SAFETY: as the caller promises. The image's code does not run meanwhile.
    unsafe { slice::from_raw_parts_mut(ptr::with_exposed_provenance_mut(address as usize), length) }
}

impl Worker<'_, '_> {
    fn set_up(&mut self) -> nix::Result<()> {
        set_pdeathsig(Signal::SIGKILL)?;
        map(&self.image.text, ProtFlags::PROT_EXEC)?;
        self.mirror.writable.iter().try_for_each(|segment| map(segment, ProtFlags::empty()))?;
        self.image.instructions.iter().for_each(|instruction| self.patch(*instruction, true));

        // On the image's stack, a signal frame would overwrite the poison.
        let size = NonZeroUsize::new(SIGNAL_STACK).ok_or(Errno::EINVAL)?;
        // SAFETY: a new mapping, wherever there is room.
        let pages = unsafe {
            mmap_anonymous(None, size, ProtFlags::PROT_READ | ProtFlags::PROT_WRITE, MapFlags::MAP_PRIVATE)
        }?;
        let stack = libc::stack_t { ss_sp: pages.as_ptr(), ss_flags: 0, ss_size: SIGNAL_STACK };
        // SAFETY: the pages are never unmapped.
        Errno::result(unsafe { libc::sigaltstack(&raw const stack, ptr::null_mut()) })?;
        let action = SigAction::new(SigHandler::SigAction(on_signal), SaFlags::SA_ONSTACK, SigSet::all());
        let signals = [Signal::SIGTRAP, Signal::SIGSEGV, Signal::SIGBUS, Signal::SIGILL, Signal::SIGFPE];
        for signal in signals {
            // SAFETY: the handler makes only system calls and copies.
            unsafe { sigaction(signal, &action) }?;
        }
        SigSet::from_iter(signals).thread_unblock()
    }

    /// Puts a trap at the start of `instruction`, or takes it away.
    fn patch(&self, instruction: Instruction, trapped: bool) {
        let Some(original) = self.image.text.slice(instruction.address, instruction.length.into()) else {
            return;
        };
        // SAFETY: the range is in the text segment, as `slice` has shown.
        let code = unsafe { mapped(instruction.address, original.len()) };
        let trap = Arch::HOST.trap();
        code[..trap.len()].copy_from_slice(if trapped { trap } else { &original[..trap.len()] });
    }

    fn finish(&mut self, message: &Message) -> ! {
        // If this fails the parent has gone, and nobody is left to tell.
        let _ = wire::send(&mut self.out, message).and_then(|()| self.out.flush());
        exit()
    }

    fn stop(&mut self, signal: i32, context: &mut libc::ucontext_t) -> io::Result<()> {
        if !std::mem::replace(&mut self.started, true) {
            context::write(context, &self.image.start);
            return Ok(());
        }
        let mut registers = context::read(context);
        let fault = Message::Fault { signal, pc: registers.pc };
        registers.pc -= Arch::HOST.pc_after_trap();
        let found =
            self.image.instructions.binary_search_by_key(&registers.pc, |instruction| instruction.address);
        let (libc::SIGTRAP, Ok(index)) = (signal, found) else { self.finish(&fault) };
        context::write(context, &registers);
        if let Some(previous) = self.open.replace(self.image.instructions[index]) {
            self.patch(previous, true);
        }
        self.patch(self.image.instructions[index], false);

        // A return leaves its address in memory, so the mirror is new enough.
        let dead = self.reaper.dead(&registers, self.mirror);
        // SAFETY: the reaper keeps to the stack segment.
        poison::fill(self.image, dead.start, unsafe { mapped(dead.start, (dead.end - dead.start) as usize) });
        let [stack, data] = &mut self.mirror.writable;
        report_changes(&mut self.out, stack, dead.start)?;
        report_changes(&mut self.out, data, data.address)?;
        if registers.pc == self.image.last {
            self.finish(&Message::Stop(registers));
        }
        wire::send(&mut self.out, &Message::Stop(registers))
    }
}

/// Brings `known` up to date from `from` on, and reports what differed.
fn report_changes(out: &mut impl Write, known: &mut Segment, from: u64) -> io::Result<()> {
    let known = &mut known.bytes[(from - known.address) as usize..];
    // SAFETY: `known` is the copy of a mapped segment.
    report_differences(out, known, unsafe { mapped(from, known.len()) }, from)
}

/// Halves the range, since an instruction changes little of it.
fn report_differences(out: &mut impl Write, known: &mut [u8], actual: &[u8], address: u64) -> io::Result<()> {
    if known == actual {
        return Ok(());
    }
    if known.len() <= 128 {
        known.copy_from_slice(actual);
        return wire::send_change(out, address, actual);
    }
    let half = known.len() / 2;
    report_differences(out, &mut known[..half], &actual[..half], address)?;
    report_differences(out, &mut known[half..], &actual[half..], address + half as u64)
}
