//! The shared core and its adapters, as an unwinder under test.

use std::sync::Arc;

use framecheck_core::{Address, Arch, Cache, Context, Memory, Mode, Pc, Runtime, Walk};
use framecheck_dart::{Dart, Trampolines};
use framecheck_hotspot::{AttachError, HotSpot};
use framecheck_llvm::{Kind, Kinds, Llvm};
use framecheck_native::{Module, Native};
use framecheck_pypy::{Bridges, MachineFrame, PyPy};
use framecheck_recording::{self as recording, Frame, RecordKind, Stop};

use super::{Answer, End, Logical, MOST_FRAMES, Scope, Snapshots, Unwinder, python};
use crate::Error;

/// framecheck's own walker.
#[derive(Default)]
pub struct Core {
    cache: Cache,
    modules: Vec<(recording::Module, Arc<Module>)>,
    native: Native,
    llvm: Llvm,
    hotspot: Option<HotSpot>,
    pypy: Option<(PyPy, Bridges)>,
    snapshots: Snapshots,
    frames_only: bool,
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

    /// Makes the searches that a PyPy needs now, so that no thread is held up by them later.
    pub(crate) fn find_python(&mut self, stop: &Stop<'_>) {
        if let Some((pypy, _)) = &mut self.pypy {
            pypy.find_threads(&Target(stop.memory));
            pypy.find_codemap(&Target(stop.memory));
        }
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
        let attach = |module: &recording::Module| match HotSpot::attach(
            &module.file,
            module.bias,
            &Target(stop.memory),
        ) {
            Err(AttachError::NotReady) => None,
            attached => {
                attached.map_err(|error| Error::Input(format!("{}: {error}", module.name))).transpose()
            }
        };
        stop.process.modules.iter().find_map(attach).transpose()
    }

    /// The stack from the frame `top` on, in the memory of `stop`.
    pub(super) fn unwind_from(&mut self, stop: &Stop<'_>, top: Context) -> Answer {
        let ((arch, _), memory) = (Self::context(stop), Target(stop.memory));
        let (dart, trampolines) = (&self.snapshots.dart, self.snapshots.dart.trampolines());
        let runtimes = runtimes(
            dart,
            &self.llvm,
            &self.native,
            self.hotspot.as_ref(),
            &trampolines,
            self.pypy.as_ref().map(|(pypy, _)| pypy),
        );
        let mut walk = Walk::new(arch, &runtimes, &memory, &mut self.cache, top);
        let (mut frames, mut logical) = (Vec::new(), Logical::default());
        let (mut for_pypy, mut is_jitted) = (Vec::new(), false);
        let end = loop {
            let (index, frame) = match walk.next_frame() {
                Ok(Some(_)) if frames.len() == MOST_FRAMES => break End::Stopped("too many frames".into()),
                Ok(Some(frame)) => (frames.len(), frame),
                Ok(None) => break End::Outermost,
                Err(error) => break End::Stopped(error.to_string()),
            };
            let context = &frame.context;
            frames.push(Frame { pc: context.pc.address.0, sp: frame.sp.0 });
            if self.frames_only {
                continue;
            }
            if self.pypy.is_some() {
                for_pypy.push(MachineFrame::from(frame));
                is_jitted |= frame.runtime == Some(runtimes.len() - 1);
            } else if let Some(owner) = frame.runtime {
                // After a failure the scopes are short, and are judged as such.
                let _ = runtimes[owner].scopes(&memory, frame, &mut |scope| {
                    // A Java frame's position is given as its line.
                    let position = match self.hotspot.as_ref().filter(|_| owner == HOTSPOT) {
                        Some(jvm) => scope
                            .position
                            .and_then(|bci| Some(jvm.line(&memory, scope.function, bci).ok()??.into())),
                        None => scope.position,
                    };
                    logical.scopes.push((index, Scope { function: scope.function, position }));
                });
            }
            if let Some(operands) = self.llvm.call_site(context.pc).and_then(|site| site.operands()) {
                let locations =
                    operands.deopt.iter().chain(operands.gc_pairs.as_flattened()).chain(operands.gc_allocas);
                logical.values.extend(
                    locations.map(|location| (index, location.read(&memory, &context.registers).ok())),
                );
            }
        };
        if let Some((pypy, bridges)) = self.pypy.as_mut().filter(|_| !self.frames_only) {
            let (path, is_in_doubt) = python::path(pypy, bridges, &memory, &for_pypy, is_jitted);
            (logical.path, logical.is_path_in_doubt) = (Some(path), is_in_doubt);
        }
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

/// The place of HotSpot's adapter among the runtimes.
const HOTSPOT: usize = 3;

/// Dart and LLVM know more of their code than the files around it say. No file holds a JVM's
/// generated code or Dart's trampolines, so the quicker adapters can be asked first. PyPy takes what is left.
fn runtimes<'a>(
    dart: &'a Dart,
    llvm: &'a Llvm,
    native: &'a Native,
    hotspot: Option<&'a HotSpot>,
    trampolines: &'a Trampolines<'_>,
    pypy: Option<&'a PyPy>,
) -> Vec<&'a dyn Runtime> {
    let in_files = [dart as &dyn Runtime, llvm, native].into_iter();
    in_files
        .chain(hotspot.map(|it| it as _))
        .chain([trampolines as _])
        .chain(pypy.map(|it| it as _))
        .collect()
}

impl Unwinder for Core {
    fn name(&self) -> &str {
        Self::NAME
    }

    fn attach(&mut self, stop: &Stop<'_>) -> Result<(), Error> {
        let process = stop.process;
        for (_, gone) in
            self.modules.extract_if(.., |(old, _)| !process.modules.iter().any(|new| old.is_same(new)))
        {
            self.llvm.detach(&gone);
        }
        let kinds = Self::kinds(&process.record_kinds);
        for new in &process.modules {
            if self.modules.iter().any(|(old, _)| old.is_same(new)) {
                continue;
            }
            let unusable = |error: &dyn std::error::Error| Error::Input(format!("{}: {error}", new.name));
            let module = Arc::new(Module::parse(&new.file, new.bias).map_err(|error| unusable(&error))?);
            self.llvm.attach(&module, &new.file, new.bias, &kinds).map_err(|error| unusable(&error))?;
            self.modules.push((new.clone(), module));
        }
        self.native = self.modules.iter().map(|(_, module)| module.clone()).collect();
        if self.hotspot.is_none() {
            self.hotspot = Self::hotspot(stop)?;
        }
        self.pypy = self.pypy.take().or_else(|| Some((python::attach(process)?, Bridges::new())));
        self.snapshots.attach(stop)
    }

    fn frames_only(&mut self) {
        self.frames_only = true;
    }

    fn unwind(&mut self, stop: &Stop<'_>) -> Answer {
        self.unwind_from(stop, Self::context(stop).1)
    }

    fn explain(&mut self, stop: &Stop<'_>) -> String {
        let ((arch, top), memory) = (Self::context(stop), Target(stop.memory));
        let (dart, trampolines) = (&self.snapshots.dart, self.snapshots.dart.trampolines());
        let runtimes = runtimes(
            dart,
            &self.llvm,
            &self.native,
            self.hotspot.as_ref(),
            &trampolines,
            self.pypy.as_ref().map(|(pypy, _)| pypy),
        );
        let mut walk = Walk::new(arch, &runtimes, &memory, &mut self.cache, top);
        match walk.next_frame().and_then(|frame| frame.map(|frame| frame.rule()).transpose()) {
            Ok(Some((rule, found, abi))) => format!("{} ({found})", rule.display(abi)),
            Ok(None) | Err(_) => "no rule".into(),
        }
    }
}
