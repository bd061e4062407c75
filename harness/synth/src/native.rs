//! The frames of a runtime's own C code: a frame record, and unwind rows for it.

use framecheck_recording::Arch;
use gimli::Register;
use gimli::write::CallFrameInstruction as Cfi;

use crate::Case;
use crate::eh_frame::{Description, return_address_column};
use crate::emit::{Op, Program, Reg, immediate_steps};

/// The registers of a C function's first four arguments.
pub(crate) fn arguments(arch: Arch) -> [Reg; 4] {
    if arch == Arch::X86_64 { [5, 4, 1, 2] } else { [0, 1, 2, 3] }
}

/// The rows for a frame record that `base` points at.
pub(crate) fn record_rows(arch: Arch, base: Reg) -> [Cfi; 3] {
    let word = arch.word() as i32;
    [
        Cfi::Cfa(Register(base.into()), 2 * word),
        Cfi::Offset(Register(arch.fp() as u16), -2 * word),
        Cfi::Offset(return_address_column(arch), -word),
    ]
}

/// Adds `rows`, which hold from the next operation on.
pub(crate) fn describe(program: &mut Program, frames: &mut Description, rows: impl IntoIterator<Item = Cfi>) {
    let here = program.here();
    frames.rows.extend(rows.into_iter().map(|row| (here, row)));
}

/// The frame record, and the bytes that a push of it adds to a call's.
fn record(arch: Arch) -> (Vec<Reg>, u32) {
    let registers = Vec::from_iter([arch.fp()].into_iter().chain(arch.link()).map(|reg| reg as Reg));
    let bytes = (registers.len() * arch.word()) as u32;
    (registers, bytes)
}

/// Begins the function at which `case` is entered. A program marks its outermost frame in both of
/// the usual ways, and a library builds a frame.
pub(crate) fn begin_start(program: &mut Program, case: &Case, arch: Arch, frames: &mut Description) {
    if case.own.is_some() {
        return enter(program, arch, frames, 0);
    }
    describe(program, frames, [Cfi::Undefined(return_address_column(arch))]);
    program.emit(Op::Constant { to: arch.fp() as Reg, value: 0 });
}

/// Ends that function.
pub(crate) fn end_start(program: &mut Program, case: &Case, arch: Arch, frames: &mut Description) {
    if case.own.is_some() { leave(program, arch, frames) } else { program.emit(Op::Exit) }
}

/// Lowers the stack pointer `sp`.
pub(crate) fn reserve(program: &mut Program, arch: Arch, sp: Reg, bytes: u32) {
    for step in immediate_steps(arch, bytes).filter(|step| *step > 0) {
        program.emit(Op::Add { to: sp, from: sp, amount: -step.cast_signed() });
    }
}

/// Builds a frame with `size` bytes beneath its record.
pub(crate) fn enter(program: &mut Program, arch: Arch, frames: &mut Description, size: u32) {
    let ((registers, bytes), sp, fp) = (record(arch), arch.sp() as Reg, arch.fp() as Reg);
    program.emit(Op::Push { registers, bytes, offset: 0 });
    describe(program, frames, record_rows(arch, sp));
    program.emit(Op::Add { to: fp, from: sp, amount: 0 });
    describe(program, frames, record_rows(arch, fp));
    reserve(program, arch, sp, size);
}

/// Removes the frame and returns. More of the function may follow.
pub(crate) fn leave(program: &mut Program, arch: Arch, frames: &mut Description) {
    let ((registers, bytes), sp, fp) = (record(arch), arch.sp() as Reg, arch.fp() as Reg);
    program.emit(Op::Add { to: sp, from: fp, amount: 0 });
    program.emit(Op::Pop { registers: registers.clone(), bytes, offset: 0 });
    let left = Cfi::Cfa(Register(sp.into()), 2 * arch.word() as i32 - bytes.cast_signed());
    describe(
        program,
        frames,
        registers.iter().map(|reg| Cfi::Restore(Register((*reg).into()))).chain([left]),
    );
    program.emit(Op::Return);
    describe(program, frames, record_rows(arch, fp));
}
