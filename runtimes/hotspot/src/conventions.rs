//! How each kind of blob is entered and left. The core's analysis does the rest, so
//! no instruction is matched here and no stub is known by name.

use framecheck_core::{
    Abi, Address, Arch, Arrivals, Base, Error, Layout, Memory, Pc, PcKind, Rule, Source, Stated,
};

use crate::port::{RETURN_ADDRESS_SLOT, SENDER_SP_SLOT};
use crate::{Blob, BlobKind, HotSpot};

fn arrivals(start: Address, repeated: bool, frame: Layout) -> Option<Arrivals> {
    Some(Arrivals { start: Pc::interrupted(start), repeated, frame, otherwise: None })
}

impl HotSpot {
    /// Stubs follow C's convention as far as they call and are called by C.
    pub(crate) fn abi(&self, kind: BlobKind) -> &'static Abi {
        if kind == BlobKind::Nmethod { self.port.java } else { self.port.java.arch.abi() }
    }

    /// A layout that vouches for no registers but the frame pointer and the thread.
    fn java_layout(&self, caller_sp: Source, return_address: Source, fp: Source) -> Layout {
        let mut layout = Layout::new(self.port.java, caller_sp, return_address);
        layout.set(self.port.java.fp, fp);
        layout
    }

    fn unchanged_fp(&self) -> Source {
        Source::Value(Base::Register(self.port.java.fp), 0)
    }

    /// A complete compiled frame: its top two words are the return address and the
    /// caller's frame pointer.
    pub(crate) fn compiled_frame(&self, blob: &Blob) -> Layout {
        let saved = |words| Source::Memory(Base::CallerSp, self.port.words(words));
        self.java_layout(
            Source::Value(Base::Register(self.port.java.sp), blob.frame_size),
            saved(-1),
            saved(-2),
        )
    }

    fn interpreter_frame(&self) -> Layout {
        let slot = |index| Source::Memory(Base::Register(self.port.java.fp), self.port.words(index));
        self.java_layout(slot(SENDER_SP_SLOT), slot(RETURN_ADDRESS_SLOT), slot(0))
    }

    /// An adapter may have put arguments between the caller's frame and the return address.
    fn interpreter_entry(&self) -> Layout {
        let (abi, own) = (self.port.java, |reg| Source::Value(Base::Register(reg), 0));
        let return_address = abi.link.map_or(Source::Memory(Base::Register(abi.sp), 0), own);
        let mut layout = self.java_layout(own(self.port.sender_sp), return_address, self.unchanged_fp());
        layout.set(self.port.method, own(self.port.method));
        layout
    }

    /// Code that was jumped to on behalf of a frame which is still there, and goes on
    /// at `return_address`.
    fn on_behalf(&self, return_address: Source) -> Layout {
        self.java_layout(
            Source::Value(Base::Register(self.port.java.sp), 0),
            return_address,
            self.unchanged_fp(),
        )
    }

    /// A deopt handler makes it look as if it had been a call. arm's pushes the return
    /// address as x86_64's does, since the link register may be live.
    fn after_deopt_handler(&self) -> Layout {
        let abi = self.port.java;
        let mut layout = abi.arch.abi().entry_layout();
        if abi.arch == Arch::Arm {
            layout.caller_sp = Source::Value(Base::Register(abi.sp), self.port.words(1));
            layout.return_address = Source::Memory(Base::Register(abi.sp), 0);
        }
        layout
    }

    /// As [`Self::on_behalf`], with the return address at `offset` in the thread.
    fn on_behalf_in_thread(&self, offset: u64, pc: Pc) -> Result<Layout, Error> {
        let offset = offset.try_into().map_err(|_| Error::Metadata(pc.address))?;
        Ok(self.on_behalf(Source::Memory(Base::Register(self.port.thread), offset)))
    }

    pub(crate) fn convention_in(&self, memory: &dyn Memory, blob: &Blob, pc: Pc) -> Result<Stated, Error> {
        let (port, start) = (&self.port, blob.code.start);
        let called = self.abi(blob.kind).entry_layout();
        let thrown = self.on_behalf(Source::Value(Base::Register(port.exception_pc), 0));
        let (none, tail_calls) =
            (Stated::default(), Stated { exit: Some(called.clone()), ..Stated::default() });
        Ok(match blob.kind {
            BlobKind::Nmethod => return self.nmethod_convention(memory, blob, pc),
            BlobKind::Interpreter => {
                let (codelet, frame) = (self.codelet_at(memory, pc.inside())?, self.interpreter_frame());
                // On ARM it jumps away with its frame in place to forward an exception.
                let none = Stated { jumps_show_nothing: true, ..none };
                if codelet.is_method_entry {
                    // No call returns to the address that such a jump passes on.
                    let usual = (pc.kind == PcKind::Returned).then_some(Rule::Layout(frame));
                    Stated {
                        arrivals: arrivals(codelet.code.start, true, self.interpreter_entry()),
                        usual,
                        ..none
                    }
                } else {
                    let usual = Some(Rule::Layout(frame.clone()));
                    Stated { arrivals: arrivals(codelet.code.start, true, frame), usual, ..none }
                }
            }
            BlobKind::MethodHandleAdapters => {
                Stated { arrivals: arrivals(start, true, self.interpreter_entry()), ..none }
            }
            BlobKind::Adapters | BlobKind::NativeWrapper => {
                Stated { arrivals: arrivals(start, true, called), ..tail_calls }
            }
            // One of C1's stubs is jumped to by others, and takes over their frame.
            BlobKind::Stub => {
                let otherwise = (blob.frame_size > 0).then(|| self.compiled_frame(blob));
                Stated {
                    arrivals: arrivals(start, false, called).map(|called| Arrivals { otherwise, ..called }),
                    ..none
                }
            }
            // arm's division stub is called, but on a zero it leaves as if it passed an exception on.
            // Only its other ways out tell the two apart. Words of data do no harm among A32 code.
            BlobKind::Stubs => Stated {
                arrivals: arrivals(start, true, Layout::new(port.java, Source::Unknown, Source::Unknown))
                    .filter(|_| port.java.arch == Arch::Arm),
                throw: port.handler.map(|handler| (handler, thrown)),
                ..tail_calls
            },
            // These drop their return address, and only their ends show the thawed frames.
            BlobKind::Continuations => {
                Stated { exit: Some(thrown), jumps_show_nothing: true, usual: Some(Rule::Resume), ..none }
            }
            BlobKind::Exception => {
                Stated { arrivals: arrivals(start, false, thrown.clone()), exit: Some(thrown), ..none }
            }
            // The blob for polls at a return is called, and is told apart by how it returns.
            BlobKind::Safepoint => {
                let polled = self.on_behalf_in_thread(self.threads.saved_exception_pc, pc)?;
                Stated { arrivals: arrivals(start, false, polled), ..none }
            }
            // No register leads to the caller while the frames are being rebuilt.
            BlobKind::UncommonTrap => {
                Stated { arrivals: arrivals(start, false, called), usual: Some(Rule::Expression), ..none }
            }
            BlobKind::Deoptimization => {
                let in_thread = self.on_behalf_in_thread(self.threads.exception_pc, pc)?;
                let entries = self.code_cache.deopt_entries(memory, blob)?.into_iter();
                let entries = entries.zip([self.after_deopt_handler(), thrown, called, in_thread]);
                // They all lead to what follows the last.
                let nearest =
                    entries.filter(|(entry, _)| *entry <= pc.inside()).max_by_key(|(entry, _)| *entry);
                let arrivals = nearest.and_then(|(entry, frame)| arrivals(entry, false, frame));
                Stated { arrivals, usual: Some(Rule::Expression), ..none }
            }
        })
    }

    fn nmethod_convention(&self, memory: &dyn Memory, blob: &Blob, pc: Pc) -> Result<Stated, Error> {
        let (nmethod, frame, none) =
            (self.nmethod(memory, blob)?, self.compiled_frame(blob), Stated::default());
        Ok(if nmethod.call_stubs.contains(&pc.inside()) {
            Stated { usual: Some(Rule::Layout(self.port.java.entry_layout())), ..none }
        } else if pc.inside() >= nmethod.call_stubs.end {
            Stated { arrivals: arrivals(nmethod.call_stubs.end, true, frame), ..none }
        } else {
            // For a loop without end, once the entry has been overwritten with a jump.
            Stated { usual: (pc.inside() >= nmethod.frame_complete).then_some(Rule::Layout(frame)), ..none }
        })
    }
}
