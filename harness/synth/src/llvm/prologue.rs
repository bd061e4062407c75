//! Emits llc's prologues and epilogues, with a row of call frame information
//! after each instruction that changes the frame.

use framecheck_recording::Arch;
use gimli::Register;
use gimli::write::CallFrameInstruction as Cfi;

use super::frame::{Frame, Group};
use crate::emit::{Label, Op, Operand, Program, Reg, Test, immediate_steps};

const PAGE: u32 = 4096;
/// With more pages than this, llc probes in a loop.
const UNROLLED_PROBES: u32 = 8;

/// On arm, popping the saved link register into this one returns.
const ARM_PC: Reg = 15;

/// Emits one function's frame code.
pub(super) struct FrameCode<'a> {
    pub program: &'a mut Program,
    pub rows: &'a mut Vec<(Label, Cfi)>,
    pub frame: &'a Frame,
}

fn dwarf(reg: Reg) -> Register {
    Register(reg.into())
}

impl FrameCode<'_> {
    fn row(&mut self, row: Cfi) {
        self.rows.push((self.program.here(), row));
    }

    fn cfa(&mut self, base: Reg, depth: u32) {
        self.row(Cfi::Cfa(dwarf(base), depth.cast_signed()));
    }

    /// Notes the stack pointer's depth, unless a frame pointer is in charge.
    pub fn moved_to(&mut self, depth: u32) {
        if self.frame.frame_pointer.is_none() {
            self.cfa(self.frame.convention.sp, depth);
        }
    }

    pub fn prologue(&mut self) {
        let (frame, convention) = (self.frame, self.frame.convention);
        let (mut depth, mut fp_is_set) = (frame.entry_depth(), false);
        if frame.signs {
            self.program.emit(Op::Sign);
            self.row(Cfi::NegateRaState);
        }
        for group in &frame.groups {
            depth += group.pushes;
            self.program.emit(Op::Push {
                registers: group.registers.clone(),
                bytes: group.pushes,
                offset: depth - group.depth,
            });
            if !fp_is_set {
                self.cfa(convention.sp, depth);
            }
            for (reg, index) in group.registers.iter().zip(0..) {
                self.row(Cfi::Offset(dwarf(*reg), -(group.depth - index * convention.word).cast_signed()));
            }
            if let Some(fp_depth) = frame.frame_pointer.filter(|_| group.registers.contains(&convention.fp)) {
                self.program.emit(Op::Add {
                    to: convention.fp,
                    from: convention.sp,
                    amount: (depth - fp_depth).cast_signed(),
                });
                self.cfa(convention.fp, fp_depth);
                fp_is_set = true;
            }
        }
        if let Some(alignment) = frame.realign {
            self.program.emit(Op::AlignDown { reg: convention.sp, alignment });
        }
        self.allocate(depth);
        if let Some(base) = frame.base_pointer {
            self.program.emit(Op::Add { to: base, from: convention.sp, amount: 0 });
        }
    }

    fn allocate(&mut self, mut depth: u32) {
        let (frame, convention) = (self.frame, self.frame.convention);
        let pages = if frame.probe { frame.allocated / PAGE } else { 0 };
        let probe = Op::Store { from: convention.scratch[0], base: convention.sp, offset: 0 };
        if pages > UNROLLED_PROBES {
            // The stack pointer varies in the loop, so the limit locates the frame.
            let (limit, bytes) = (convention.spare, pages * PAGE);
            self.program.emit(Op::Add { to: limit, from: convention.sp, amount: 0 });
            self.program.emit(Op::Add { to: limit, from: limit, amount: -bytes.cast_signed() });
            depth += bytes;
            if frame.frame_pointer.is_none() {
                self.cfa(limit, depth);
            }
            let again = self.program.here();
            self.program.emit(Op::Add {
                to: convention.sp,
                from: convention.sp,
                amount: -PAGE.cast_signed(),
            });
            self.program.emit(probe);
            self.program.emit(Op::Compare(convention.sp, Operand::Register(limit)));
            self.program.emit(Op::Branch(Test::NotEqual, again));
            self.moved_to(depth);
        } else {
            for _ in 0..pages {
                self.move_sp(depth, depth + PAGE);
                self.program.emit(probe.clone());
                depth += PAGE;
            }
        }
        self.move_sp(depth, frame.depth());
    }

    /// Moves the stack pointer from one depth to another.
    pub fn move_sp(&mut self, mut from: u32, to: u32) {
        let convention = self.frame.convention;
        for step in immediate_steps(convention.arch, from.abs_diff(to)).filter(|step| *step > 0) {
            let amount = if to < from { step.cast_signed() } else { -step.cast_signed() };
            self.program.emit(match (convention.arch, amount) {
                // One byte each, where `sub` and `add` take four.
                (Arch::X86_64, -8) => {
                    Op::Push { registers: vec![convention.scratch[0]], bytes: 8, offset: 0 }
                }
                (Arch::X86_64, 8) => Op::Pop { registers: vec![convention.scratch[1]], bytes: 8, offset: 0 },
                _ => Op::Add { to: convention.sp, from: convention.sp, amount },
            });
            from = from.wrapping_add_signed(-amount);
            self.moved_to(from);
        }
    }

    /// Removes the frame and leaves by `exit`. The code that follows still has
    /// the frame.
    pub fn epilogue(&mut self, exit: Op) {
        let (frame, convention) = (self.frame, self.frame.convention);
        self.row(Cfi::RememberState);
        let mut depth = frame.saved_depth();
        match frame.frame_pointer.filter(|_| !frame.is_fixed()) {
            Some(fp_depth) => self.program.emit(Op::Add {
                to: convention.sp,
                from: convention.fp,
                amount: -(depth - fp_depth).cast_signed(),
            }),
            None => self.move_sp(frame.depth(), depth),
        }
        let (mut fp_is_set, mut exit) = (frame.frame_pointer.is_some(), Some(exit));
        for Group { registers, pushes, depth: group_depth } in frame.groups.iter().rev() {
            let mut popped = registers.clone();
            if let Some(link) = popped
                .last_mut()
                .filter(|last| convention.arch == Arch::Arm && Some(**last) == convention.link)
                && exit.take_if(|exit| matches!(exit, Op::Return)).is_some()
            {
                *link = ARM_PC;
            }
            self.program.emit(Op::Pop { registers: popped, bytes: *pushes, offset: depth - group_depth });
            depth -= pushes;
            fp_is_set &= !registers.contains(&convention.fp);
            if !fp_is_set {
                self.cfa(convention.sp, depth);
            }
            for reg in registers {
                self.row(Cfi::Restore(dwarf(*reg)));
            }
        }
        if frame.signs {
            self.program.emit(Op::Authenticate);
            self.row(Cfi::NegateRaState);
        }
        exit.into_iter().for_each(|exit| self.program.emit(exit));
        self.row(Cfi::RestoreState);
    }
}
