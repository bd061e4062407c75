//! The framehop crate, as an unwinder under test.

use std::sync::Arc;

use framehop::aarch64::{CacheAarch64, PtrAuthMask, UnwindRegsAarch64, UnwinderAarch64};
use framehop::x86_64::{CacheX86_64, UnwindRegsX86_64, UnwinderX86_64};
use framehop::{ExplicitModuleSectionInfo, FrameAddress};
use object::{Object, ObjectSection, ObjectSegment};

use crate::Error;
use crate::unwinder::{About, Answer, Arch, Claims, End, Frame, MOST_FRAMES, Module, Stop, Unwinder};

type Bytes = Arc<[u8]>;

/// Its caches outlive changes to the code, as a profiler's would.
#[derive(Default)]
pub(super) struct Framehop {
    x86_64: (UnwinderX86_64<Bytes>, CacheX86_64),
    aarch64: (UnwinderAarch64<Bytes>, CacheAarch64),
    /// The files that it has been given, and where each starts.
    modules: Vec<(Module, u64)>,
}

impl Framehop {
    pub const NAME: &str = "framehop";
    pub const GIVEN: &str = "`.eh_frame`; the stack, and the pc, sp, frame pointer and link register";
    /// The manifest pins this one.
    const VERSION: &str = "0.16.0";
}

fn convert(module: &Module) -> Option<framehop::Module<Bytes>> {
    let file = object::File::parse(&*module.file).ok()?;
    let start = file.segments().map(|it| it.address()).min()?;
    let end = file.segments().map(|it| it.address().saturating_add(it.size())).max()?;
    let range =
        |name| file.section_by_name(name).map(|it| it.address()..it.address().saturating_add(it.size()));
    let sections = ExplicitModuleSectionInfo {
        text_svma: range(".text"),
        got_svma: range(".got"),
        eh_frame_svma: range(".eh_frame"),
        eh_frame: file.section_by_name(".eh_frame").and_then(|it| it.data().ok()).map(Into::into),
        ..Default::default()
    };
    let loaded = start.wrapping_add(module.bias)..end.wrapping_add(module.bias);
    Some(framehop::Module::new(module.name.clone(), loaded, module.bias, sections))
}

/// Walks from `registers`, in which `sp` finds the stack pointer.
fn walk<U: framehop::Unwinder>(
    (unwinder, cache): &mut (U, U::Cache),
    stop: &Stop<'_>,
    mut registers: U::UnwindRegs,
    sp: fn(&U::UnwindRegs) -> u64,
) -> Answer {
    let mut read = |address| stop.memory.word(stop.process.arch, address).ok_or(());
    let (mut frames, mut address) =
        (vec![stop.frame()], FrameAddress::from_instruction_pointer(stop.registers.pc));
    let end = loop {
        address = match unwinder.unwind_frame(address, &mut registers, cache, &mut read) {
            Ok(Some(_)) if frames.len() == MOST_FRAMES => break End::Stopped("too many frames".into()),
            Ok(Some(pc)) if let Some(address) = FrameAddress::from_return_address(pc) => address,
            Ok(Some(_)) => break End::Stopped(framehop::Error::ReturnAddressIsNull.to_string()),
            Ok(None) => break End::Outermost,
            Err(error) => break End::Stopped(error.to_string()),
        };
        frames.push(Frame { pc: stop.process.arch.strip(address.address()), sp: sp(&registers) });
    };
    Answer { frames, end, logical: None }
}

impl Unwinder for Framehop {
    fn name(&self) -> &str {
        Self::NAME
    }

    fn about(&self) -> Option<About> {
        Some(About { version: Self::VERSION.into(), given: Self::GIVEN.into() })
    }

    fn claims(&self) -> Claims {
        let arches = vec![Arch::X86_64, Arch::Aarch64];
        Claims {
            arches,
            inlined: false,
            values: false,
            tables: true,
            all_registers: false,
            ..Claims::default()
        }
    }

    fn attach(&mut self, stop: &Stop<'_>) -> Result<(), Error> {
        use framehop::Unwinder;
        let loaded = &stop.process.modules;
        for (_, start) in self.modules.extract_if(.., |(known, _)| !loaded.iter().any(|it| it.is_same(known)))
        {
            self.x86_64.0.remove_module(start);
            self.aarch64.0.remove_module(start);
        }
        for module in loaded {
            let is_new = !self.modules.iter().any(|(known, _)| known.is_same(module));
            let Some(converted) = is_new.then(|| convert(module)).flatten() else { continue };
            self.modules.push((module.clone(), converted.avma_range().start));
            match stop.process.arch {
                Arch::X86_64 => self.x86_64.0.add_module(converted),
                _ => self.aarch64.0.add_module(converted),
            }
        }
        Ok(())
    }

    fn unwind(&mut self, stop: &Stop<'_>) -> Answer {
        let (arch, general) = (stop.process.arch, &stop.registers.general);
        let (sp, fp) = (general[arch.sp()], general[arch.fp()]);
        match arch.link() {
            None => walk(
                &mut self.x86_64,
                stop,
                UnwindRegsX86_64::new(stop.registers.pc, sp, fp),
                UnwindRegsX86_64::sp,
            ),
            Some(link) => {
                let mask = PtrAuthMask(arch.strip(u64::MAX));
                let registers = UnwindRegsAarch64::new_with_ptr_auth_mask(mask, general[link], sp, fp);
                walk(&mut self.aarch64, stop, registers, UnwindRegsAarch64::sp)
            }
        }
    }
}
