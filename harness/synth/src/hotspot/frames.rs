//! The prologues, epilogues and polls of compiled code (`c1_MacroAssembler_*.cpp`,
//! `macroAssembler_*.cpp` and the `.ad` files).

use framecheck_recording::Arch;

use super::jvm::Jvm;
use super::machine::{Machine, Version};
use super::masm::ZERO;
use super::routine::Routine;
use crate::emit::{Label, Masm, Op, Test};

const PAGE: i32 = 4096;
/// aarch64 saves the frame record first in frames of this size or more, and
/// takes the size from a register in those of the next.
const LARGE_FRAME: i32 = 512 + 16;
const HUGE_FRAME: i32 = 4096 + 16;

/// `mov [rsp + disp32], eax`.
const X86_BANG: [u8; 3] = [0x89, 0x84, 0x24];
/// `sub rsp, imm32`, which is long enough to be patched with a jump.
const X86_LONG_SUBTRACT: [u8; 3] = [0x48, 0x81, 0xec];
/// `cmp dword [r15 + 0x20], imm32`.
const X86_COMPARE_GUARD: [u8; 4] = [0x41, 0x81, 0x7f, Machine::DISARMED_GUARD as u8];
/// `test [r10], eax`.
const X86_POLL: [u8; 3] = [0x41, 0x85, 0x02];
/// `ldr wzr, [x8]`.
const AARCH64_POLL: u32 = 0xb940_011f;
/// An nmethod's guard. The thread's differs, so every entry is an armed one.
const GUARD: i32 = 1;

impl Jvm<'_> {
    /// aarch64 starts with an instruction that may be replaced with a jump.
    pub fn patchable_entry(&mut self) {
        if self.m.arch == Arch::Aarch64 {
            self.emit(Op::Nop);
        }
    }

    /// Touches the stack at the end of the shadow zone, and each page that a frame
    /// of `size` bytes adds to it.
    pub fn bang(&mut self, size: i32) {
        let m = self.m;
        for distance in (0..=size / PAGE).map(|page| m.shadow_zone.cast_signed() + page * PAGE) {
            let (address, value) = match m.arch {
                Arch::X86_64 => {
                    self.encoded_with(&X86_BANG, -distance);
                    continue;
                }
                Arch::Aarch64 => (m.scratch[1], ZERO),
                Arch::Arm => (m.scratch[0], m.free[0]),
            };
            self.add(address, m.sp, -distance);
            self.store(value, address, 0);
        }
    }

    /// Builds a frame of `size` bytes, the return address included.
    pub fn build_frame(&mut self, size: i32, is_leaf: bool, sets_fp: bool) {
        let (m, record) = (self.m, size - 2 * self.m.word);
        match m.arch {
            Arch::X86_64 if is_leaf => {
                self.encoded_with(&X86_LONG_SUBTRACT, size - m.word);
                self.store(m.fp, m.sp, record);
                if sets_fp {
                    self.mov(m.fp, m.sp);
                    self.add(m.fp, m.fp, record);
                }
            }
            Arch::Aarch64 if size < LARGE_FRAME => {
                self.move_sp(-size);
                self.store_pair([m.fp, self.frame_record()[1]], record);
                if sets_fp {
                    self.add(m.fp, m.sp, record);
                }
            }
            _ => {
                if sets_fp {
                    self.enter()
                } else {
                    self.push(&self.frame_record())
                }
                self.resize_frame(size, true);
            }
        }
    }

    pub fn remove_frame(&mut self, size: i32) {
        let m = self.m;
        if m.arch == Arch::Aarch64 && size < LARGE_FRAME {
            self.load_pair([m.fp, self.frame_record()[1]], size - 2 * m.word);
            return self.move_sp(size);
        }
        self.resize_frame(size, false);
        self.pop(&self.frame_record());
    }

    /// Allocates or frees what lies beneath the frame record.
    fn resize_frame(&mut self, size: i32, down: bool) {
        let (m, bytes) = (self.m, size - 2 * self.m.word);
        if m.arch != Arch::Aarch64 || size < HUGE_FRAME {
            return self.move_sp(if down { -bytes } else { bytes });
        }
        self.constant(m.scratch[0], bytes as u64);
        self.emit(Op::Index { to: m.sp, base: m.sp, index: m.scratch[0], shift: 0, down });
    }

    /// JDK 25's check of the guard, with the frame built but not yet complete.
    /// C2 has the call out of line, at `slow`.
    pub fn entry_barrier(&mut self, slow: Option<Label>) {
        let (m, done) = (self.m, self.program.new_label());
        if m.version != Version::Jdk25 {
            return;
        }
        if m.arch == Arch::X86_64 {
            self.encoded_with(&X86_COMPARE_GUARD, GUARD);
        } else {
            self.constant(m.scratch[1], GUARD as u64);
            self.compare_with_thread(m.scratch[1], Machine::DISARMED_GUARD);
        }
        if let Some(slow) = slow {
            return self.emit(Op::Branch(Test::NotEqual, slow));
        }
        self.emit(Op::Branch(Test::Equal, done));
        self.call_entry_barrier(done);
        self.bind(done);
    }

    /// Goes on at `done`. ARM keeps the guard word in the code, after the call.
    pub fn call_entry_barrier(&mut self, done: Label) {
        let call = self.far_call(Routine::EntryBarrier);
        self.emit_call(call);
        if self.m.link.is_some() {
            self.emit(Op::Jump(done));
            self.emit(Op::Reserve(4));
        }
    }

    /// Reads the polling page, and returns the label of that instruction.
    pub fn poll_page(&mut self) -> Label {
        let (m, page) = (self.m, self.m.scratch[0]);
        if m.version == Version::Jdk8 {
            self.constant(page, self.addresses.polling_page);
        } else {
            self.load(page, m.thread, m.polling_page());
        }
        let poll = self.program.here();
        match m.arch {
            Arch::X86_64 => self.emit(Op::Encoded(X86_POLL.into())),
            Arch::Aarch64 => self.encoded(AARCH64_POLL),
            Arch::Arm => self.load(page, page, 0),
        }
        poll
    }

    /// The poll between removing the frame and returning. Returns the labels of its
    /// branch and of its slow path, if it has those.
    pub fn return_poll(&mut self) -> Option<[Label; 2]> {
        if !self.m.polls_with_branch() {
            self.poll_page();
            return None;
        }
        let labels = [self.program.here(), self.program.new_label()];
        self.compare_with_thread(self.m.sp, self.m.polling_word());
        self.emit(Op::Branch(Test::Above, labels[1]));
        Some(labels)
    }

    /// It runs past `_frame_complete_offset`, and with no frame.
    pub fn return_poll_slow_path(&mut self, poll: Label) {
        let (m, pc) = (self.m, self.m.scratch[0]);
        self.emit(Op::AddressOf { to: pc, label: poll });
        self.store_field(pc, m.thread, "JavaThread::_saved_exception_pc");
        self.jump(Routine::SafepointBlob);
    }
}
