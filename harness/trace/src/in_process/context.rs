//! The host's signal context, by DWARF register numbers.

use framecheck_recording::Registers;
use libc::{mcontext_t, ucontext_t};

cfg_select! {
    target_arch = "x86_64" => {
        type Word = i64;

        /// The pc, the status, then the general registers.
        fn fields(m: &mut mcontext_t) -> impl Iterator<Item = &mut Word> {
            let [r8, r9, r10, r11, r12, r13, r14, r15, rdi, rsi, rbp, rbx, rdx, rax, rcx, rsp, rip, flags, ..] = &mut m.gregs;
            [rip, flags, rax, rdx, rcx, rbx, rsi, rdi, rbp, rsp, r8, r9, r10, r11, r12, r13, r14, r15].into_iter()
        }
    }
    target_arch = "aarch64" => {
        type Word = u64;

        fn fields(m: &mut mcontext_t) -> impl Iterator<Item = &mut Word> {
            [&mut m.pc, &mut m.pstate].into_iter().chain(&mut m.regs).chain([&mut m.sp])
        }
    }
    target_arch = "arm" => {
        type Word = u32;

        fn fields(m: &mut mcontext_t) -> impl Iterator<Item = &mut Word> {
            let low = [&mut m.arm_r0, &mut m.arm_r1, &mut m.arm_r2, &mut m.arm_r3, &mut m.arm_r4, &mut m.arm_r5];
            let high = [&mut m.arm_r6, &mut m.arm_r7, &mut m.arm_r8, &mut m.arm_r9, &mut m.arm_r10, &mut m.arm_fp];
            let special = [&mut m.arm_ip, &mut m.arm_sp, &mut m.arm_lr];
            [&mut m.arm_pc, &mut m.arm_cpsr].into_iter().chain(low).chain(high).chain(special)
        }
    }
}

pub(super) fn read(context: &mut ucontext_t) -> Registers {
    let mut registers = Registers::default();
    let values = [&mut registers.pc, &mut registers.status].into_iter().chain(&mut registers.general);
    for (value, field) in values.zip(fields(&mut context.uc_mcontext)) {
        *value = i128::from(*field) as u64;
    }
    registers
}

pub(super) fn write(context: &mut ucontext_t, registers: &Registers) {
    for (field, value) in fields(&mut context.uc_mcontext)
        .zip([registers.pc, registers.status].into_iter().chain(registers.general))
    {
        *field = i128::from(value) as Word;
    }
}
