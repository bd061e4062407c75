//! One frame of a walk, as a fault sees it, and the ways in which it can go on from there.

use foldhash::HashMap;
use framecheck_core::{
    Abi, Address, Arch, Base, Cache, Code, Context, Convention, Error, Frame, Layout, Memory, Pc, PcKind,
    Reg, Rule, Runtime, Source, Walk,
};
use framecheck_hotspot::{Blob, BlobKind, HotSpot, Nmethod};

use crate::adapters::{Files, Walked};
use crate::unwinder::End;

/// What follows a frame.
#[expect(clippy::large_enum_variant, reason = "one exists at a time")]
pub(super) enum Step {
    /// The core walks on from this caller.
    To(Context),
    End(End),
}

impl Step {
    pub fn give_up(reason: &str) -> Self {
        Self::End(End::Stopped(reason.into()))
    }
}

impl From<Result<Option<Context>, Error>> for Step {
    fn from(caller: Result<Option<Context>, Error>) -> Self {
        match caller {
            Ok(Some(caller)) => Self::To(caller),
            Ok(None) => Self::End(End::Outermost),
            Err(error) => Self::give_up(&error.to_string()),
        }
    }
}

/// What a fault keeps from stop to stop.
#[derive(Default)]
pub(super) struct Memo {
    pub kinds: HashMap<Address, PcKind>,
    pub frame_sizes: HashMap<Pc, i32>,
}

pub(super) struct Site<'a> {
    pub arch: Arch,
    pub memory: &'a dyn Memory,
    pub frame: &'a Frame,
    /// The frames so far. This one is the last.
    pub walked: &'a [Walked],
    pub runtimes: &'a [&'a dyn Runtime],
    pub files: &'a Files,
    pub jvm: Option<&'a HotSpot>,
    pub cache: &'a mut Cache,
    pub memo: &'a mut Memo,
}

impl<'a> Site<'a> {
    pub fn pc(&self) -> Pc {
        self.frame.context.pc
    }

    /// The pc, if it is of this kind.
    pub fn pc_if(&self, kind: PcKind) -> Option<Pc> {
        Some(self.pc()).filter(|pc| pc.kind == kind)
    }

    /// The core's rule, if it is a layout, and the convention of the code.
    pub fn layout(&self) -> Option<(&'a Layout, &'static Abi)> {
        match self.frame.rule() {
            Ok((Rule::Layout(layout), _, abi)) => Some((layout, abi)),
            _ => None,
        }
    }

    /// The size of the frame, if the core's rule counts from the stack pointer.
    pub fn frame_size(&self) -> Option<i32> {
        let (layout, abi) = self.layout()?;
        match layout.caller_sp {
            Source::Value(Base::Register(base), size) if base == abi.sp => Some(size),
            _ => None,
        }
    }

    /// The frame pointer that the core's rule counts from, if it does.
    pub fn frame_pointer(&self) -> Option<Reg> {
        let (layout, abi) = self.layout()?;
        let (Source::Value(Base::Register(base), _) | Source::Memory(Base::Register(base), _)) =
            layout.caller_sp
        else {
            return None;
        };
        abi.frame_pointers.contains(base).then_some(base)
    }

    pub fn runtime(&self) -> Option<&'a dyn Runtime> {
        Some(self.runtimes[self.frame.runtime?])
    }

    /// The code at `pc`, whichever runtime owns it.
    pub fn code_at(&self, pc: Pc) -> Option<Code> {
        self.runtimes.iter().find_map(|runtime| runtime.code_at(self.memory, pc).ok()?)
    }

    /// The rule that the frame's runtime publishes for `pc`.
    pub fn published(&self, pc: Pc) -> Option<Rule> {
        self.runtime()?.landmark(self.memory, pc).ok()?
    }

    pub fn convention(&self) -> Option<Convention> {
        self.runtime()?.convention(self.memory, self.pc()).ok()?
    }

    /// The frame's piece of HotSpot's code cache.
    pub fn blob(&self) -> Option<Blob> {
        self.jvm?.blob_at(self.memory, self.pc().inside()).ok()?
    }

    /// The compiled Java method whose main code the frame is in.
    pub fn nmethod(&self) -> Option<(Blob, Nmethod)> {
        let blob = self.blob().filter(|blob| blob.kind == BlobKind::Nmethod)?;
        let nmethod = self.jvm?.nmethod(self.memory, &blob).ok()?;
        (self.pc().inside() < nmethod.call_stubs.start).then_some((blob, nmethod))
    }

    /// Whether the frame is the one that a signal handler returns to.
    pub fn is_signal_frame(&self) -> bool {
        matches!(self.frame.rule(), Ok((Rule::Resume | Rule::Expression, ..)))
            && self.runtime().is_some_and(|runtime| {
                matches!(runtime.resume(self.memory, &self.frame.context), Ok(Some(it)) if it.pc.kind == PcKind::Interrupted)
            })
    }

    /// The caller by the core's rule, if that is a layout.
    pub fn caller(&self) -> Option<Context> {
        let (layout, abi) = self.layout()?;
        layout.apply(abi, self.memory, &self.frame.context.registers).ok()
    }

    /// Goes on by `layout`.
    pub fn by(&self, layout: &Layout, abi: &Abi) -> Step {
        layout.apply(abi, self.memory, &self.frame.context.registers).map(Some).into()
    }

    /// Goes on by the core's layout, but with the caller's stack pointer `size` bytes above this one.
    /// Whatever the frame has saved moves with it.
    pub fn by_size(&self, size: i32) -> Option<Step> {
        let (layout, abi) = self.layout()?;
        let registers = &self.frame.context.registers;
        let shift = size.checked_sub(self.distance_to(&self.caller()?)?).filter(|shift| *shift != 0)?;
        let (Source::Value(Base::Register(base), _) | Source::Memory(Base::Register(base), _)) =
            layout.caller_sp
        else {
            return None;
        };
        let mut shifted = *registers;
        shifted.set(base, registers.get(base).ok()?.checked_add_signed(shift.into())?);
        Some(layout.apply(abi, self.memory, &shifted).map(Some).into())
    }

    /// The bytes from this frame's stack pointer up to `caller`'s.
    pub fn distance_to(&self, caller: &Context) -> Option<i32> {
        let sp = caller.registers.get(self.layout()?.1.sp).ok()?;
        sp.checked_sub(self.frame.sp.0)?.try_into().ok()
    }

    /// Goes on as the core would if the frame were at `pc`.
    pub fn as_if_at(&mut self, pc: Pc) -> Step {
        let frame = Context { pc, ..self.frame.context };
        let mut walk = Walk::new(self.arch, self.runtimes, self.memory, self.cache, frame);
        let own = walk.next_frame().map(drop);
        own.and_then(|()| Ok(walk.next_frame()?.map(|caller| caller.context))).into()
    }
}

/// A frame whose two oldest words are the return address and the caller's frame pointer, and
/// which ends `size` bytes above `base`.
pub(super) fn framed(abi: &Abi, base: Reg, size: i32) -> Layout {
    let saved = |words: i32| Source::Memory(Base::CallerSp, -words * i32::from(abi.word));
    let mut layout = Layout::new(abi, Source::Value(Base::Register(base), size), saved(1));
    layout.set(abi.fp, saved(2));
    layout
}

/// Such a frame, with the frame pointer at those two words.
pub(super) fn frame_record(abi: &Abi) -> Layout {
    framed(abi, abi.fp, 2 * i32::from(abi.word))
}
