//! The shared core and its adapters, as an unwinder under test.

use framecheck_core::{Address, Arch, Cache, Context, Memory, Mode, Pc, Rule, Runtime, Walk};
use framecheck_hotspot::HotSpot;
use framecheck_llvm::{Kind, Kinds};
use framecheck_recording::{self as recording, Frame, RecordKind, Stop};

use super::{Answer, End, Logical, MOST_FRAMES, Scope, Unwinder};
use crate::Error;
use crate::adapters::{self, Adapter, Files, Walked};

/// framecheck's own walker.
pub struct Core {
    cache: Cache,
    adapters: Vec<Box<dyn Adapter>>,
    frames_only: bool,
}

impl Default for Core {
    /// Dart knows more of its code than the files around it say. No file holds the other
    /// runtimes' code, so the quicker adapter can be asked first.
    fn default() -> Self {
        let mut adapters = adapters::of_runtimes();
        adapters.insert(1, Box::new(Files::default()));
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
        let (mut walked, mut logical) = (Vec::new(), Logical::default());
        let end = loop {
            let (index, frame) = match walk.next_frame() {
                Ok(Some(_)) if walked.len() == MOST_FRAMES => break End::Stopped("too many frames".into()),
                Ok(Some(frame)) => (walked.len(), frame),
                Ok(None) => break End::Outermost,
                Err(error) => break End::Stopped(error.to_string()),
            };
            walked.push(Walked {
                pc: frame.context.pc,
                sp: frame.sp,
                is_outermost: matches!(frame.rule(), Ok((Rule::Outermost, ..))),
                adapter: frame.runtime.map(|it| owners[it]),
            });
            let Some(runtime) = frame.runtime.filter(|_| !self.frames_only) else { continue };
            let adapter = &self.adapters[owners[runtime]];
            // After a failure the scopes are short, and are judged as such.
            let _ = runtimes[runtime].scopes(&memory, frame, &mut |scope| {
                logical.scopes.push((
                    index,
                    Scope { function: scope.function, position: adapter.line(&memory, scope) },
                ));
            });
            logical
                .values
                .extend(adapter.values(&memory, &frame.context).into_iter().map(|value| (index, value)));
        };
        for (own, adapter) in self.adapters.iter_mut().enumerate().filter(|_| !self.frames_only) {
            adapter.finish(&memory, &walked, own, &mut logical);
        }
        let frames = walked.iter().map(|frame| Frame { pc: frame.pc.address.0, sp: frame.sp.0 }).collect();
        Answer { frames, end, logical: (!self.frames_only).then_some(logical) }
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
fn runtimes(adapters: &[Box<dyn Adapter>]) -> (Vec<usize>, Vec<&dyn Runtime>) {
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
