//! The frame of a trace: its prologue, its epilogue and its guards.
//!
//! | | bytes, with the return address | thread-local | shadow-stack entry |
//! |---|---|---|---|
//! | x86_64 | 192 | sp + 176 | sp + 152 |
//! | aarch64 | 80 | sp + 24 | sp + 32 |
//! | arm | 104 | sp + 64 | sp |
//!
//! Real PyPy has no entry on arm. Ours takes the room of d14 and d15, which are not saved.

use framecheck_recording::Arch;

use super::codemap::{Block, Owner};
use super::masm::Machine;
use super::memory::{Field, Global, JITTED_TAG, Local, WILD};
use super::runtime::Routine;
use super::unit::{Cursor, Kind, Part, Unit};
use crate::emit::{Label, Masm, Op, Operand, Origin, Reg, Test};
use crate::{Change, Role};

/// x86_64: the bytes for outgoing arguments. The saved registers follow, rbp first.
pub(super) const PASS_ON_MY_FRAME: i32 = 96;
const X86_64_SIZE: i32 = 184;
const AARCH64_SIZE: u32 = 80;
pub(super) const AARCH64_IP1: Reg = 17;
pub(super) const AARCH64_LR: Reg = 30;
pub(super) const ARM_LR: Reg = 14;
pub(super) const ARM_PC: Reg = 15;
/// With the link register or the pc, these are all that arm pushes. r1 is the thread-local pointer.
const ARM_SAVED: [Reg; 9] = [1, 4, 5, 6, 7, 8, 9, 10, 11];
const ARM_ENTRY_SIZE: i32 = 16;

impl Machine {
    /// Where a trace keeps the thread-local pointer.
    pub fn thread_slot(&self) -> i32 {
        match self.arch {
            Arch::X86_64 => 176,
            Arch::Aarch64 => 24,
            Arch::Arm => 64,
        }
    }

    fn entry_slot(&self) -> i32 {
        match self.arch {
            Arch::X86_64 => 152,
            Arch::Aarch64 => 32,
            Arch::Arm => 0,
        }
    }

    pub fn shadow_stack(&self) -> i32 {
        Local::ShadowStack as i32 * self.word
    }

    /// The bytes that a frame takes on the GC's root stack.
    fn roots(&self) -> i32 {
        if self.arch == Arch::Arm { self.word } else { 2 * self.word }
    }
}

impl Unit<'_> {
    /// Starts a block whose first records are `stack`, oldest first.
    pub fn begin_block(&mut self, name: String, block: Block, stack: &[u32]) -> Cursor {
        let entry = block.entry;
        let back = self.begin(name, Kind::Block(block), entry);
        let start = self.pieces[self.piece()].frames.start;
        stack.iter().for_each(|id| self.block().enter_portal_frame(*id, start));
        self.program.origin.uncarried = 0;
        back
    }

    /// Starts a short block that has a prologue.
    pub fn begin_entry(&mut self, name: String, owner: Owner, entry: Label, id: u32) -> Cursor {
        self.begin_block(name, Block::new(owner, entry, false), &[id])
    }

    /// Ends the block. Its table gets `spare` more bytes than it needs.
    pub fn end_block(&mut self, spare: u32, back: Cursor) {
        let word = self.m.arch.word();
        let used = Vec::from_iter(self.block().table.iter().rev().map(|object| u64::from(*object)));
        let size = (spare as usize + used.len() * word).next_multiple_of(2 * word);
        let words = std::iter::repeat_n(self.done.into(), size / word - used.len()).chain(used);
        let bytes = words.flat_map(|object: u64| object.to_le_bytes().into_iter().take(word)).collect();
        let origin = Origin { role: Role::Data, ..Origin::START_UP };
        self.in_part(Part::Table, |unit| unit.program.emit_from(Op::Encoded(bytes), origin));
        self.end(back);
    }

    /// The prologue, whose arguments are the jitframe and the thread-local pointer.
    pub fn call_header(&mut self) {
        let Machine { sp, fp, kept, args: [jitframe, thread, ..], .. } = self.m;
        self.program.origin.role = Role::Prologue;
        match self.m.arch {
            Arch::X86_64 => {
                self.add(sp, sp, -X86_64_SIZE);
                self.store(fp, sp, PASS_ON_MY_FRAME);
                self.store(thread, sp, self.m.thread_slot());
                self.link_entry();
                self.mov(fp, jitframe);
                kept.into_iter()
                    .zip(1..)
                    .for_each(|(reg, slot)| self.store(reg, sp, PASS_ON_MY_FRAME + 8 * slot));
            }
            Arch::Aarch64 => {
                self.emit(Op::Push { registers: vec![AARCH64_LR, fp], bytes: AARCH64_SIZE, offset: 0 });
                self.emit(Op::Push { registers: kept[..2].into(), bytes: 0, offset: 64 });
                self.link_entry();
                self.store(thread, sp, self.m.thread_slot());
                self.mov(fp, jitframe);
            }
            Arch::Arm => {
                self.push(&[&ARM_SAVED[..], &[ARM_LR]].concat());
                // vpush {d8-d13}
                self.encoded(0xed2d_8b0c);
                self.add(sp, sp, -ARM_ENTRY_SIZE);
                self.link_entry();
                self.mov(fp, jitframe);
            }
        }
        self.push_roots();
        self.check_stack(None);
        self.program.origin.role = Role::Body;
    }

    fn link_entry(&mut self) {
        let Machine { sp, word, ip, args: [_, thread, ..], .. } = self.m;
        let (slot, head) = (self.m.entry_slot(), self.m.shadow_stack());
        if self.m.arch == Arch::X86_64 {
            let (rax, r10) = (0, 10);
            self.add(rax, sp, slot);
            self.load(r10, thread, head);
            self.store(r10, rax, 0);
            self.store(sp, rax, word);
            // mov qword [rax + 16], JITTED_TAG
            self.encoded_with(&[0x48, 0xc7, 0x40, 0x10], JITTED_TAG.cast_signed());
            return self.store(rax, thread, head);
        }
        let value = if self.m.arch == Arch::Arm { ip } else { AARCH64_IP1 };
        self.load(ip, thread, head);
        self.store(ip, sp, slot);
        self.mov(value, sp);
        self.store(value, sp, slot + word);
        self.emit(Op::Constant { to: ip, value: JITTED_TAG });
        self.store(ip, sp, slot + 2 * word);
        self.add(ip, sp, slot);
        self.store(ip, thread, head);
    }

    fn unlink_entry(&mut self) {
        let [thread, next] = match self.m.arch {
            Arch::X86_64 => [1, 0],
            Arch::Aarch64 => [self.m.ip, AARCH64_IP1],
            Arch::Arm => [self.m.ip, ARM_LR],
        };
        self.load(thread, self.m.sp, self.m.thread_slot());
        self.load(next, self.m.sp, self.m.entry_slot());
        self.store(next, thread, self.m.shadow_stack());
    }

    fn push_roots(&mut self) {
        let Machine { fp, ip, word, kept: [rbx, ..], .. } = self.m;
        let [place, top] = match self.m.arch {
            Arch::X86_64 => [ip, rbx],
            Arch::Aarch64 => [AARCH64_IP1, 8],
            Arch::Arm => [ARM_LR, ip],
        };
        self.load_int(place, self.global(Global::RootStackTop));
        self.load(top, place, 0);
        match self.m.arch {
            // mov qword [rbx], 1
            Arch::X86_64 => self.encoded_with(&[0x48, 0xc7, 0x03], 1),
            Arch::Aarch64 => {
                self.emit(Op::Constant { to: ip, value: 1 });
                self.store(ip, top, 0);
            }
            Arch::Arm => {}
        }
        self.store(fp, top, self.m.roots() - word);
        self.add(top, top, self.m.roots());
        self.store(top, place, 0);
    }

    fn pop_roots(&mut self) {
        let (place, top) =
            (self.m.ip, if self.m.arch == Arch::Aarch64 { AARCH64_IP1 } else { self.m.kept[0] });
        if self.m.arch == Arch::X86_64 {
            self.load_int(top, self.global(Global::RootStackTop));
            // sub qword [rbx], 16
            return self.emit(Op::Encoded(vec![0x48, 0x83, 0x2b, 0x10]));
        }
        self.load_int(place, self.global(Global::RootStackTop));
        self.load(top, place, 0);
        self.add(top, top, -self.m.roots());
        self.store(top, place, 0);
    }

    /// The collector may have moved the jitframe during a call.
    pub fn reload_frame(&mut self) {
        let top = if self.m.arch == Arch::X86_64 { self.m.args[3] } else { self.m.ip };
        self.get(top, Global::RootStackTop);
        self.load(self.m.fp, top, -self.m.word);
    }

    /// Compares the depth of the stack with its limit. If the check is ever to fail, `uncarried`
    /// is what the codemap lacks out of line.
    pub fn check_stack(&mut self, uncarried: Option<u16>) {
        let Machine { sp, ip, .. } = self.m;
        let [depth, limit] = match self.m.arch {
            Arch::X86_64 => self.m.scratch,
            Arch::Aarch64 => [AARCH64_LR, AARCH64_IP1],
            Arch::Arm => [ip, ARM_LR],
        };
        self.get(depth, Global::StackEnd);
        self.get(limit, Global::StackLength);
        if self.m.arch == Arch::Aarch64 {
            self.mov(ip, sp);
        }
        self.emit(Op::Subtract { to: depth, right: if self.m.arch == Arch::Aarch64 { ip } else { sp } });
        self.emit(Op::Compare(depth, Operand::Register(limit)));
        match (self.m.arch, uncarried) {
            (Arch::Arm, _) => {
                let target =
                    if uncarried.is_some() { self.routine(Routine::StackCheckStub) } else { self.never() };
                let call = vec![Op::Constant { to: ip, value: self.address(target) }, Op::CallTo(ip)];
                self.emit(Op::Conditionally(Test::Above, call));
            }
            (_, Some(uncarried)) => self.slow_path(Test::Above, uncarried, |unit| {
                let stub = unit.routine(Routine::StackCheckStub);
                unit.far_call(stub, None);
            }),
            (_, None) => {
                let never = self.never();
                self.emit(Op::Branch(Test::Above, never));
            }
        }
    }

    /// Code for when the last comparison passes `test`. Only x86_64 puts it out of line, where
    /// the codemap lacks `uncarried` functions.
    pub fn slow_path(&mut self, test: Test, uncarried: u16, emit: impl FnOnce(&mut Self)) {
        let [path, back] = [(); 2].map(|()| self.program.new_label());
        if self.m.arch == Arch::X86_64 {
            self.emit(Op::Branch(test, path));
            self.in_part(Part::OutOfLine, |unit| {
                unit.program.origin.uncarried = uncarried;
                unit.emit(Op::Label(path));
                emit(unit);
                unit.emit(Op::Jump(back));
            });
        } else {
            self.emit(Op::Branch(test.opposite(), back));
            emit(self);
        }
        self.emit(Op::Label(back));
    }

    /// Leaves the trace, with `descr` in its jitframe. The changes are those of the first and
    /// the last instruction.
    pub fn finish(&mut self, descr: u32, [first, last]: [Option<Change>; 2]) {
        self.program.origin.role = first.map_or(Role::Body, Role::Changes);
        let reg = self.load_from_table(descr);
        self.program.origin.role = Role::Body;
        self.store(reg, self.m.fp, self.m.offset(Field::Descr));
        self.call_footer(last);
    }

    /// The epilogue, whose result is the jitframe.
    pub fn call_footer(&mut self, change: Option<Change>) {
        let Machine { sp, fp, kept, result, .. } = self.m;
        self.program.origin.role = Role::Epilogue;
        if self.m.arch == Arch::X86_64 {
            self.unlink_entry();
        }
        self.mov(result, fp);
        self.pop_roots();
        let last = match self.m.arch {
            Arch::X86_64 => {
                for (slot, reg) in [&[fp], &kept[..]].concat().into_iter().enumerate().rev() {
                    self.load(reg, sp, PASS_ON_MY_FRAME + 8 * slot as i32);
                }
                self.add(sp, sp, X86_64_SIZE);
                Op::Return
            }
            Arch::Aarch64 => {
                self.unlink_entry();
                self.emit(Op::Pop { registers: kept[..2].into(), bytes: 0, offset: 64 });
                self.emit(Op::Pop { registers: vec![AARCH64_LR, fp], bytes: AARCH64_SIZE, offset: 0 });
                Op::Return
            }
            Arch::Arm => {
                self.unlink_entry();
                self.add(sp, sp, ARM_ENTRY_SIZE);
                // vpop {d8-d13}
                self.encoded(0xecbd_8b0c);
                self.pop_op(&[&ARM_SAVED[..], &[ARM_PC]].concat())
            }
        };
        self.emit_changing(change, last);
        self.program.origin.role = Role::Body;
    }

    /// The stub of a guard. It hands its descr and a GC map to the shared recovery code, which
    /// on ARM it reaches by a call that never returns.
    pub fn quick_failure(&mut self, descr: u32) {
        let (Machine { fp, ip, .. }, recovery) = (self.m, self.routine(Routine::FailureRecovery));
        if self.m.arch == Arch::Aarch64 {
            self.load_from_table(descr);
            self.store(ip, fp, self.m.offset(Field::Descr));
            self.load_int(ip, WILD);
            self.store(ip, fp, self.m.offset(Field::GcMap));
        } else {
            self.push_from_table(descr);
            self.load_ip(WILD);
            self.push(&[ip]);
        }
        if self.m.arch == Arch::X86_64 {
            self.far_jump(recovery, Some(Change::Leaves));
        } else {
            self.far_call(recovery, Some(Change::Leaves));
        }
    }

    /// What leads a guard to its bridge. On x86_64 it is the guard's own branch, at `at`, and
    /// on ARM it is the start of its stub.
    pub fn jump_to_bridge(&mut self, at: Label, bridge: Label) {
        match self.m.arch {
            Arch::X86_64 => {
                // jne bridge
                self.encoded_with(
                    &[0x0f, 0x85],
                    self.address(bridge).wrapping_sub(self.address(at) + 6).cast_signed(),
                );
            }
            Arch::Aarch64 => self.far_call(bridge, None),
            Arch::Arm => self.far_jump(bridge, None),
        }
    }
}
