//! What async-profiler's 32-bit arm port does at the top of a HotSpot stack, when that
//! is in a stub or in a compiled frame that is not complete.
//!
//! It looks at one instruction, and otherwise trusts the link register. To grade that
//! alone, the core does the rest: it says when a compiled frame is not complete, walks
//! from any other pc, and goes on from the caller that the heuristic finds.

use framecheck_core::{Address, Context, Reg, Registers};
use framecheck_hotspot::{Blob, BlobKind, HotSpot};
use framecheck_recording::{Arch, Stop};

use super::{Answer, Core, End, Target, Unwinder};
use crate::Error;

const FP: usize = 11;
const SP: usize = 13;
const LR: usize = 14;
const BX_LR: u64 = 0xe12f_ff1e;
const POP_FP_LR: u64 = 0xe8bd_4800;
/// `sub sp, sp, #N`, where the low byte is N.
const SUB_SP: u64 = 0xe24d_d000;
/// It takes that for part of a prologue up to this many bytes past the entry.
const PROLOGUE: u64 = 16;
/// The names of stubs that it takes to have no frame start with these.
const FRAMELESS: [&[u8]; 3] = [b"itable", b"vtable", b"InlineCacheBuffer"];

/// Where it looks for the caller.
#[derive(Clone, Copy)]
enum Guess {
    LinkRegister,
    /// The frame pointer and the return address are on top of the stack.
    Pushed,
    GiveUp,
}

#[derive(Default)]
pub(super) struct ArmHeuristic {
    core: Core,
    jvm: Option<HotSpot>,
}

impl ArmHeuristic {
    pub const NAME: &str = "arm-heuristic";

    /// `None` where the heuristic is not used. `walked` is the core's answer.
    fn guess(&self, stop: &Stop<'_>, walked: &Answer) -> Option<Guess> {
        let (jvm, memory, top) = (self.jvm.as_ref()?, Target(stop.memory), stop.frame());
        let blob = jvm.blob_at(&memory, Address(top.pc)).ok()??;
        let instruction = stop.memory.word(Arch::Arm, top.pc)?;
        match blob.kind {
            BlobKind::Interpreter => None,
            BlobKind::Nmethod | BlobKind::NativeWrapper => {
                let nmethod = jvm.nmethod(&memory, &blob).ok()?;
                let is_prologue = (1..=PROLOGUE).contains(&top.pc.wrapping_sub(nmethod.verified_entry.0));
                if top.pc >= nmethod.frame_complete.0 && has_whole_frame(&blob, walked) {
                    None
                } else if (is_prologue && instruction & !0xff == SUB_SP) || instruction == POP_FP_LR {
                    Some(Guess::Pushed)
                } else {
                    Some(Guess::LinkRegister)
                }
            }
            _ => {
                let mut buffer = [0; 32];
                let name = blob.name.read(&memory, &mut buffer).ok()?;
                let has_no_frame = top.pc == blob.code.start.0
                    || instruction == BX_LR
                    || FRAMELESS.iter().any(|start| name.starts_with(start));
                Some(if has_no_frame { Guess::LinkRegister } else { Guess::GiveUp })
            }
        }
    }
}

fn has_whole_frame(blob: &Blob, walked: &Answer) -> bool {
    matches!(walked.frames[..], [top, caller, ..] if top.sp.checked_add_signed(blob.frame_size.into()) == Some(caller.sp))
}

fn caller(stop: &Stop<'_>, guess: Guess) -> Option<Context> {
    let (own, mut registers) = (&stop.registers.general, Registers::default());
    let word = |offset| stop.memory.word(Arch::Arm, own[SP] + offset);
    let (pc, sp, fp) = match guess {
        Guess::LinkRegister => (own[LR], own[SP], own[FP]),
        Guess::Pushed => (word(4)?, own[SP] + 8, word(0)?),
        Guess::GiveUp => return None,
    };
    registers.set(Reg(SP as u8), sp);
    registers.set(Reg(FP as u8), fp);
    let pc = Core::context(stop).0.abi().return_address(pc);
    Some(Context { pc, registers })
}

impl Unwinder for ArmHeuristic {
    fn name(&self) -> &str {
        Self::NAME
    }

    fn attach(&mut self, stop: &Stop<'_>) -> Result<(), Error> {
        if stop.process.arch != Arch::Arm {
            return Err(Error::Input(format!("{} knows only arm; choose it with --arch arm", Self::NAME)));
        }
        self.jvm = Core::hotspot(stop)?;
        self.core.attach(stop)
    }

    fn unwind(&mut self, stop: &Stop<'_>) -> Answer {
        let walked = Answer { logical: None, ..self.core.unwind(stop) };
        let Some(guess) = self.guess(stop, &walked) else { return walked };
        let older = match caller(stop, guess) {
            Some(context) => self.core.unwind_from(stop, context),
            None => Answer { end: End::Stopped("it has no guess in this stub".into()), ..Answer::default() },
        };
        let frames = [stop.frame()].into_iter().chain(older.frames).collect();
        Answer { frames, end: older.end, logical: None }
    }

    fn explain(&mut self, stop: &Stop<'_>) -> String {
        let walked = self.core.unwind(stop);
        match self.guess(stop, &walked) {
            Some(Guess::LinkRegister) => "cfa=sp ra=lr",
            Some(Guess::Pushed) => "cfa=sp+8 ra=[cfa-4] r11=[cfa-8]",
            Some(Guess::GiveUp) => "no rule",
            None => "(left to the core)",
        }
        .into()
    }
}
