//! The shared core and its adapters, as an unwinder under test.

use framecheck_core::{Address, Arch, Cache, Context, Memory, Mode, Pc, Runtime, Walk};
use framecheck_hotspot::HotSpot;
use framecheck_llvm::{Kind, Kinds};
use framecheck_recording::{self as recording, RecordKind, Stop};

use super::transcript::Transcript;
use super::{Answer, End, Unwinder};
use crate::Error;
use crate::adapters::{self, Adapter, Files};

/// framecheck's own walker.
pub struct Core {
    pub(super) cache: Cache,
    pub(super) adapters: Vec<Box<dyn Adapter>>,
    pub(super) frames_only: bool,
}

impl Default for Core {
    /// Dart knows more of its code than the files around it say. No file holds the other
    /// runtimes' code, so the quicker adapter can be asked first.
    fn default() -> Self {
        let mut adapters = adapters::of_runtimes();
        adapters.insert(Self::FILES, Box::new(Files::default()));
        Self { cache: Cache::new(), adapters, frames_only: false }
    }
}

/// A stop's memory, as the core reads it.
pub struct Target<'a>(pub &'a dyn recording::Memory);

impl Memory for Target<'_> {
    fn read(&self, address: Address, buffer: &mut [u8]) -> Result<(), framecheck_core::Error> {
        self.0.read(address.0, buffer).ok_or(framecheck_core::Error::Unreadable(address))
    }
}

impl Core {
    pub(super) const NAME: &str = "core";
    /// The index of the adapter for ELF files.
    pub(super) const FILES: usize = 1;

    /// Empties the rule cache.
    pub fn forget(&mut self) {
        self.cache.clear();
    }

    /// Does now what would otherwise hold a thread up at its first walk.
    pub(crate) fn prepare(&mut self, stop: &Stop<'_>) {
        self.adapters.iter_mut().for_each(|adapter| adapter.prepare(&Target(stop.memory)));
    }

    /// The architecture and newest frame of `stop`, in the core's own terms.
    pub fn context(stop: &Stop<'_>) -> (Arch, Context) {
        let registers = stop.registers.general[..stop.process.arch.registers()].iter().copied().collect();
        let arch = match stop.process.arch {
            recording::Arch::X86_64 => Arch::X86_64,
            recording::Arch::Aarch64 => Arch::Aarch64,
            recording::Arch::Arm => Arch::Arm,
        };
        let mode = Mode::of_status(arch, stop.registers.status);
        (arch, Context { pc: Pc { mode, ..Pc::interrupted(Address(stop.registers.pc)) }, registers })
    }

    /// The adapter for the JVM that is loaded and ready at `stop`, if there is one.
    ///
    /// # Errors
    /// Names what its tables lack.
    pub fn hotspot(stop: &Stop<'_>) -> Result<Option<HotSpot>, Error> {
        adapters::attach_hotspot(stop)
    }

    /// The stack from the frame `top` on, in the memory of `stop`.
    pub(super) fn unwind_from(&mut self, stop: &Stop<'_>, top: Context) -> Answer {
        let ((arch, _), memory) = (Self::context(stop), Target(stop.memory));
        let (owners, runtimes) = runtimes(&self.adapters);
        let mut walk = Walk::new(arch, &runtimes, &memory, &mut self.cache, top);
        let mut transcript = Transcript::new(self.frames_only);
        let end = loop {
            match walk.next_frame() {
                Ok(Some(_)) if transcript.is_full() => break End::Stopped("too many frames".into()),
                Ok(Some(frame)) => transcript.add(&memory, frame, &self.adapters, &owners, &runtimes),
                Ok(None) => break End::Outermost,
                Err(error) => break End::Stopped(error.to_string()),
            }
        };
        transcript.finish(&memory, &mut self.adapters, end)
    }

    /// The adapter's form of a list of record kinds.
    pub fn kinds(record_kinds: &[(u64, RecordKind)]) -> Kinds {
        let convert = |kind| match kind {
            RecordKind::Statepoint => Kind::Statepoint,
            RecordKind::Stackmap => Kind::Stackmap,
            RecordKind::Patchpoint => Kind::Patchpoint,
        };
        record_kinds.iter().map(|(id, kind)| (*id, convert(*kind))).collect()
    }
}

/// The runtimes in the order in which a walk asks them, and the index of each one's adapter.
pub(super) fn runtimes(adapters: &[Box<dyn Adapter>]) -> (Vec<usize>, Vec<&dyn Runtime>) {
    let all = || adapters.iter().enumerate();
    let listed = all().flat_map(|(index, adapter)| adapter.runtimes().into_iter().map(move |it| (index, it)));
    listed.chain(all().filter_map(|(index, adapter)| Some((index, adapter.fallback()?)))).unzip()
}

impl Unwinder for Core {
    fn name(&self) -> &str {
        Self::NAME
    }

    fn attach(&mut self, stop: &Stop<'_>) -> Result<(), Error> {
        self.adapters.iter_mut().try_for_each(|adapter| adapter.attach(stop))
    }

    fn frames_only(&mut self) {
        self.frames_only = true;
    }

    fn unwind(&mut self, stop: &Stop<'_>) -> Answer {
        self.unwind_from(stop, Self::context(stop).1)
    }

    fn explain(&mut self, stop: &Stop<'_>) -> String {
        let ((arch, top), memory) = (Self::context(stop), Target(stop.memory));
        let (_, runtimes) = runtimes(&self.adapters);
        let mut walk = Walk::new(arch, &runtimes, &memory, &mut self.cache, top);
        match walk.next_frame().and_then(|frame| frame.map(|frame| frame.rule()).transpose()) {
            Ok(Some((rule, found, abi))) => format!("{} ({found})", rule.display(abi)),
            Ok(None) | Err(_) => "no rule".into(),
        }
    }
}
