//! The host's signal context, by DWARF register numbers.

use framecheck_recording::Registers;
use libc::{
    REG_EFL, REG_R8, REG_R9, REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15, REG_RAX, REG_RBP, REG_RBX,
    REG_RCX, REG_RDI, REG_RDX, REG_RIP, REG_RSI, REG_RSP, ucontext_t,
};

const GENERAL: [i32; 16] = [
    REG_RAX, REG_RDX, REG_RCX, REG_RBX, REG_RSI, REG_RDI, REG_RBP, REG_RSP, REG_R8, REG_R9, REG_R10, REG_R11,
    REG_R12, REG_R13, REG_R14, REG_R15,
];

pub(super) fn read(context: &ucontext_t) -> Registers {
    let value = |index: i32| context.uc_mcontext.gregs[index as usize].cast_unsigned();
    let mut registers = Registers { pc: value(REG_RIP), status: value(REG_EFL), ..Registers::default() };
    registers.general[..GENERAL.len()].copy_from_slice(&GENERAL.map(value));
    registers
}

/// Sets the pc and the general registers.
pub(super) fn write(context: &mut ucontext_t, registers: &Registers) {
    for (index, value) in GENERAL.into_iter().zip(registers.general).chain([(REG_RIP, registers.pc)]) {
        context.uc_mcontext.gregs[index as usize] = value.cast_signed();
    }
}
