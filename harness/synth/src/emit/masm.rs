//! Short names for the operations that every macro assembler uses.

use super::{Label, Op, Operand, Reg, Test};

/// A dialect's generator of code.
pub(crate) trait Masm {
    fn emit(&mut self, op: Op);

    /// One instruction of either ARM architecture.
    fn encoded(&mut self, instruction: u32) {
        self.emit(Op::Encoded(instruction.to_le_bytes().into()));
    }

    /// One x86_64 instruction that ends in a 32-bit operand.
    fn encoded_with(&mut self, start: &[u8], operand: i32) {
        self.emit(Op::Encoded([start, &operand.to_le_bytes()].concat()));
    }

    fn add(&mut self, to: Reg, from: Reg, amount: i32) {
        self.emit(Op::Add { to, from, amount });
    }

    fn load(&mut self, to: Reg, base: Reg, offset: i32) {
        self.emit(Op::Load { to, base, offset });
    }

    fn store(&mut self, from: Reg, base: Reg, offset: i32) {
        self.emit(Op::Store { from, base, offset });
    }

    fn branch(&mut self, left: Reg, test: Test, right: Operand, target: Label) {
        self.emit(Op::Compare(left, right));
        self.emit(Op::Branch(test, target));
    }
}
