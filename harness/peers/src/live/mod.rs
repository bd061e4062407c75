//! Unwinders that can walk only the thread that calls them.
//!
//! This process has the image at its true addresses. For each stop it takes a signal, and the
//! handler puts the stop's registers in the saved context while it walks: to the unwinder, the
//! signal has interrupted the image, as a profiler's would.

#![allow(unsafe_code)]

mod backtrace;
mod libgcc;

use std::cell::Cell;
use std::ffi::c_void;
use std::num::NonZeroUsize;
use std::ptr;

use framecheck_recording::{Arch, Image, Registers};
use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, raise, sigaction};

pub(crate) use self::backtrace::Backtrace;
pub(crate) use self::libgcc::Libgcc;
use crate::target::{Loaded, Target};
use crate::{Failure, Walk, Walker};

/// The fields of `gregs`, in the order of their DWARF numbers.
const FIELDS: [i32; 16] = {
    use libc::*;
    [
        REG_RAX, REG_RDX, REG_RCX, REG_RBX, REG_RSI, REG_RDI, REG_RBP, REG_RSP, REG_R8, REG_R9, REG_R10,
        REG_R11, REG_R12, REG_R13, REG_R14, REG_R15,
    ]
};

/// An unwinder of the calling thread.
pub(crate) trait Local {
    const GIVES_SP: bool;

    fn version(&self) -> String;

    /// Withdraws the tables that it has been given, while they are still in memory.
    fn deregister(&mut self);

    /// Gives it those of `file`, which are in memory.
    fn register(&mut self, file: &Loaded);

    /// The stack, from this call on.
    fn walk(&mut self) -> Walk;
}

type Handler<'a> = &'a mut dyn FnMut(&mut libc::ucontext_t);

thread_local! {
    /// Points to a [`Handler`] while the signal is raised.
    static HANDLER: Cell<*mut c_void> = const { Cell::new(ptr::null_mut()) };
}

extern "C" fn on_signal(_: i32, _: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: it is null, unless `Live::walk` is waiting for this signal with its handler.
    let Some(handler) = (unsafe { HANDLER.take().cast::<Handler<'_>>().as_mut() }) else { return };
    // SAFETY: with SA_SIGINFO, this is a `ucontext_t` that is ours alone until we return.
    handler(unsafe { &mut *context.cast() });
}

pub(crate) struct Live<L>(L);

impl<L: Local> Live<L> {
    pub fn new(local: L) -> Result<Self, Failure> {
        let (start, end) = (Image::ADDRESSES.start as usize, Image::ADDRESSES.end as usize);
        let length = NonZeroUsize::new(end - start).ok_or("images have no addresses")?;
        let flags = MapFlags::MAP_PRIVATE | MapFlags::MAP_NORESERVE | MapFlags::MAP_FIXED_NOREPLACE;
        // SAFETY: nothing is replaced.
        unsafe {
            mmap_anonymous(
                NonZeroUsize::new(start),
                length,
                ProtFlags::PROT_READ | ProtFlags::PROT_WRITE,
                flags,
            )
        }?;
        let action = SigAction::new(SigHandler::SigAction(on_signal), SaFlags::empty(), SigSet::empty());
        // SAFETY: the handler does something only when this thread has raised the signal itself.
        unsafe { sigaction(Signal::SIGPROF, &action) }?;
        Ok(Self(local))
    }
}

impl<L: Local> Walker for Live<L> {
    fn version(&self) -> String {
        self.0.version()
    }

    fn arches(&self) -> &'static [Arch] {
        &[Arch::X86_64]
    }

    fn gives_sp(&self) -> bool {
        L::GIVES_SP
    }

    fn load(&mut self, target: &Target) -> Result<(), Failure> {
        self.0.deregister();
        for file in &target.files {
            file.tables()
                .into_iter()
                .flatten()
                .try_for_each(|(address, bytes)| self.write(address, bytes))?;
            self.0.register(file);
        }
        Ok(())
    }

    fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), Failure> {
        if !Image::ADDRESSES.contains(&address) || bytes.len() as u64 > Image::ADDRESSES.end - address {
            return Err(format!("{address:#x} is outside any image").into());
        }
        // SAFETY: `new` has mapped these addresses, and no reference points there.
        unsafe { ptr::copy(bytes.as_ptr(), ptr::with_exposed_provenance_mut(address as usize), bytes.len()) };
        Ok(())
    }

    fn walk(&mut self, _: &Target, registers: &Registers) -> Result<Walk, Failure> {
        let mut walk = Walk::default();
        let mut handler: Handler<'_> = &mut |context| {
            let (fields, own) = (&raw mut context.uc_mcontext.gregs, context.uc_mcontext.gregs);
            let mut stopped = own;
            for (field, value) in
                FIELDS.into_iter().zip(registers.general).chain([(libc::REG_RIP, registers.pc)])
            {
                stopped[field as usize] = value.cast_signed();
            }
            // SAFETY: the context is ours. The unwinder finds it by the stack, unknown to the compiler.
            unsafe { fields.write_volatile(stopped) };
            walk = self.0.walk();
            // SAFETY: as above.
            unsafe { fields.write_volatile(own) };
        };
        HANDLER.set((&raw mut handler).cast());
        raise(Signal::SIGPROF)?;
        // The handler's own frames come first.
        let own = walk.frames.iter().take_while(|frame| !Image::ADDRESSES.contains(&frame.pc)).count();
        walk.frames.drain(..own);
        Ok(walk)
    }
}
