//! Short names for operations, and the sequences that HotSpot's macro assemblers
//! share.

use framecheck_recording::Arch;

use super::jvm::Jvm;
use super::machine::Slot;
use super::routine::Routine;
use super::vm::Vm;
use crate::emit::{Label, Masm, Op, Operand, Reg, Test, Width};

/// As the source of a store on aarch64, this is `xzr`.
pub(super) const ZERO: Reg = 31;
pub(super) const ARM_PC: Reg = 15;
const LEAVE: u8 = 0xc9;

impl Masm for Jvm<'_> {
    fn emit(&mut self, op: Op) {
        if self.is_at_bytecode {
            self.carried.push((self.program.here(), false, true));
        }
        self.program.emit(op);
    }

    fn add(&mut self, to: Reg, from: Reg, amount: i32) {
        if amount == 0 { self.mov(to, from) } else { self.emit(Op::Add { to, from, amount }) }
    }
}

impl Jvm<'_> {
    pub fn bind(&mut self, label: Label) {
        self.program.emit(Op::Label(label));
    }

    pub fn constant(&mut self, to: Reg, value: u64) {
        self.emit(Op::Constant { to, value: value as u32 });
    }

    pub fn mov(&mut self, to: Reg, from: Reg) {
        if to != from {
            self.emit(Op::Add { to, from, amount: 0 });
        }
    }

    pub fn move_sp(&mut self, amount: i32) {
        self.add(self.m.sp, self.m.sp, amount);
    }

    pub fn add_register(&mut self, to: Reg, index: Reg) {
        self.emit(Op::Index { to, base: to, index, shift: 0, down: false });
    }

    pub fn subtract(&mut self, to: Reg, index: Reg) {
        self.emit(Op::Index { to, base: to, index, shift: 0, down: true });
    }

    /// `to` is `index` words above `base`.
    pub fn words_above(&mut self, to: Reg, base: Reg, index: Reg) {
        self.emit(Op::Index { to, base, index, shift: self.m.word_shift(), down: false });
    }

    pub fn words_below(&mut self, to: Reg, base: Reg, index: Reg) {
        self.emit(Op::Index { to, base, index, shift: self.m.word_shift(), down: true });
    }

    /// Sets the stack pointer to `from`, aligned.
    pub fn align_sp(&mut self, from: Reg) {
        self.emit(Op::Mask { to: self.m.sp, from, alignment: self.m.stack_alignment });
    }

    pub fn field(&self, path: &str) -> i32 {
        self.memory.structs.offset(path)
    }

    pub fn load_field(&mut self, to: Reg, object: Reg, path: &str) {
        self.load(to, object, self.field(path));
    }

    pub fn store_field(&mut self, from: Reg, object: Reg, path: &str) {
        self.store(from, object, self.field(path));
    }

    pub fn load_u2(&mut self, to: Reg, base: Reg, path: &str) {
        self.emit(Op::LoadPart { to, base, offset: self.field(path) as u8, width: Width::Half });
    }

    /// A register that holds zero.
    pub fn zero(&mut self) -> Reg {
        if self.m.arch == Arch::Aarch64 {
            return ZERO;
        }
        self.constant(self.m.scratch[0], 0);
        self.m.scratch[0]
    }

    pub fn clear(&mut self, base: Reg, offset: i32) {
        let zero = self.zero();
        self.store(zero, base, offset);
    }

    /// Compares with a word of the thread.
    pub fn compare_with_thread(&mut self, left: Reg, offset: i32) {
        let (thread, scratch) = (self.m.thread, self.m.scratch[0]);
        if self.m.arch == Arch::X86_64 {
            return self.emit(Op::Compare(left, Operand::Memory(thread, offset)));
        }
        self.load(scratch, thread, offset);
        self.emit(Op::Compare(left, Operand::Register(scratch)));
    }

    /// Runs `body` as often as `counter` says, which must be once or more.
    pub fn count_down(&mut self, counter: Reg, body: impl FnOnce(&mut Self)) {
        let again = self.program.here();
        body(self);
        self.add(counter, counter, -1);
        self.branch(counter, Test::NotEqual, Operand::Number(0), again);
    }

    /// Goes to `label` if the thread's pending exception passes `test` against null.
    pub fn branch_on_pending(&mut self, test: Test, label: Label) {
        let pending = self.m.scratch[1];
        self.load(pending, self.m.thread, self.m.pending_exception());
        self.branch(pending, test, Operand::Number(0), label);
    }

    /// Emits `code`, or a trap in its place if it never runs.
    pub fn or_trap(&mut self, runs: bool, code: impl FnOnce(&mut Self)) {
        if runs { code(self) } else { self.emit(Op::Trap) }
    }

    /// Pushes `registers`, so that the first is lowest. aarch64 needs pairs.
    pub fn push(&mut self, registers: &[Reg]) {
        for group in registers.chunks(self.registers_at_once()).rev() {
            let bytes = group.len() as u32 * self.m.word as u32;
            self.emit(Op::Push { registers: group.into(), bytes, offset: 0 });
        }
    }

    pub fn pop(&mut self, registers: &[Reg]) {
        for group in registers.chunks(self.registers_at_once()) {
            let bytes = group.len() as u32 * self.m.word as u32;
            self.emit(Op::Pop { registers: group.into(), bytes, offset: 0 });
        }
    }

    fn registers_at_once(&self) -> usize {
        match self.m.arch {
            Arch::X86_64 => 1,
            Arch::Aarch64 => 2,
            Arch::Arm => 16,
        }
    }

    /// aarch64's `stp` at an offset from the stack pointer.
    pub fn store_pair(&mut self, registers: [Reg; 2], offset: i32) {
        self.emit(Op::Push { registers: registers.into(), bytes: 0, offset: offset as u32 });
    }

    pub fn load_pair(&mut self, registers: [Reg; 2], offset: i32) {
        self.emit(Op::Pop { registers: registers.into(), bytes: 0, offset: offset as u32 });
    }

    /// The frame pointer, and the link register if there is one.
    pub fn frame_record(&self) -> Vec<Reg> {
        [self.m.fp].into_iter().chain(self.m.link).collect()
    }

    pub fn enter(&mut self) {
        self.push(&self.frame_record());
        self.mov(self.m.fp, self.m.sp);
    }

    pub fn leave(&mut self) {
        if self.m.arch == Arch::X86_64 {
            return self.emit(Op::Encoded(vec![LEAVE]));
        }
        self.mov(self.m.sp, self.m.fp);
        self.pop(&self.frame_record());
    }

    /// arm pops the return address straight into the pc.
    pub fn leave_and_return(&mut self) {
        if self.m.arch == Arch::Arm {
            self.mov(self.m.sp, self.m.fp);
            return self.pop(&[self.m.fp, ARM_PC]);
        }
        self.leave();
        self.emit(Op::Return);
    }

    /// Takes the return address of a function that has no frame.
    pub fn take_return_address(&mut self, to: Reg) {
        match self.m.link {
            Some(link) => self.mov(to, link),
            None => self.pop(&[to]),
        }
    }

    /// Makes `from` the return address of the function that is jumped to next.
    pub fn give_return_address(&mut self, from: Reg) {
        match self.m.link {
            Some(link) => self.mov(link, from),
            None => self.push(&[from]),
        }
    }

    /// Loads a return address from memory, and gives it.
    pub fn load_return_address(&mut self, base: Reg, offset: i32) {
        let register = self.m.link.unwrap_or(self.m.scratch[0]);
        self.load(register, base, offset);
        self.give_return_address(register);
    }

    pub fn jump(&mut self, routine: Routine) {
        let label = self.demand(routine);
        self.emit(Op::Jump(label));
    }

    /// A jump to another blob, which may be too far for aarch64's `b`.
    pub fn far_jump(&mut self, routine: Routine) {
        match self.far_call(routine) {
            Op::CallTo(register) => self.emit(Op::JumpTo(register)),
            _ => self.jump(routine),
        }
    }

    /// Emits a call, and returns the label of its return address.
    pub fn emit_call(&mut self, call: Op) -> Label {
        self.emit(call);
        let back = self.program.here();
        self.return_addresses.push(back);
        back
    }

    pub fn call(&mut self, routine: Routine) -> Label {
        let label = self.demand(routine);
        self.emit_call(Op::Call(label))
    }

    /// A call from the code cache into C, which is too far for aarch64's `bl`.
    pub fn far_call(&mut self, routine: Routine) -> Op {
        let label = self.demand(routine);
        if self.m.arch != Arch::Aarch64 {
            return Op::Call(label);
        }
        self.emit(Op::AddressOf { to: self.m.scratch[0], label });
        Op::CallTo(self.m.scratch[0])
    }

    /// Calls the VM with the stack as it is.
    pub fn call_runtime(&mut self, function: Vm) -> Label {
        let call = self.far_call(Routine::Vm(function));
        self.emit_call(call)
    }

    /// `call_VM_leaf`, which aligns the stack. x86_64 tests the alignment, and this
    /// is the arm of the test that has to mend it.
    pub fn call_leaf(&mut self, function: Vm) {
        self.around_leaf_call(|jvm| _ = jvm.call_runtime(function));
    }

    pub fn around_leaf_call(&mut self, call: impl FnOnce(&mut Self)) {
        let m = self.m;
        match m.arch {
            Arch::X86_64 => {
                self.move_sp(-8);
                call(self);
                self.move_sp(8);
            }
            Arch::Aarch64 => {
                self.push(&[m.scratch[0], m.method]);
                call(self);
                self.pop(&[m.scratch[0], m.method]);
            }
            Arch::Arm => {
                let kept = m.preserved[0];
                self.push(&[kept]);
                self.mov(kept, m.sp);
                self.align_sp(m.sp);
                call(self);
                self.mov(m.sp, kept);
                self.pop(&[kept]);
            }
        }
    }

    /// The offset in the thread of a field of its `JavaFrameAnchor`.
    pub fn anchor(&self, field: &str) -> i32 {
        self.field("JavaThread::_anchor") + self.field(&format!("JavaFrameAnchor::{field}"))
    }

    /// Runs `call` with this frame as the thread's last Java frame. x86_64 leaves the
    /// pc to be found beneath `sp`.
    pub fn with_anchor(&mut self, sp: Reg, has_fp: bool, call: impl FnOnce(&mut Self)) {
        let (m, back) = (self.m, self.program.new_label());
        let mut fields = vec![];
        if has_fp {
            fields.push(self.anchor("_last_Java_fp"));
            self.store(m.fp, m.thread, fields[0]);
        }
        if m.link.is_some() {
            let pc = if m.arch == Arch::Arm { ARM_PC } else { m.scratch[0] };
            if pc != ARM_PC {
                self.emit(Op::AddressOf { to: pc, label: back });
            }
            fields.push(self.anchor("_last_Java_pc"));
            self.store(pc, m.thread, self.anchor("_last_Java_pc"));
        }
        // aarch64 cannot store its stack pointer.
        let from = if (m.arch, sp) == (Arch::Aarch64, m.sp) { m.scratch[0] } else { sp };
        self.mov(from, sp);
        self.store(from, m.thread, self.anchor("_last_Java_sp"));
        call(self);
        self.bind(back);
        let zero = self.zero();
        for field in [self.anchor("_last_Java_sp")].into_iter().chain(fields) {
            self.store(zero, m.thread, field);
        }
    }

    /// `pointer` as an interpreter frame keeps it in `slot`.
    pub fn relativise(&mut self, pointer: Reg, slot: Slot) -> Reg {
        if !self.m.is_relative(slot) {
            return pointer;
        }
        let scratch = self.m.scratch[1];
        self.mov(scratch, pointer);
        self.subtract(scratch, self.m.fp);
        self.emit(Op::ShiftRight(scratch, self.m.word_shift()));
        scratch
    }

    pub fn save(&mut self, from: Reg, slot: Slot) {
        let from = self.relativise(from, slot);
        self.store(from, self.m.fp, self.m.offset(slot));
    }

    pub fn restore(&mut self, to: Reg, slot: Slot) {
        let m = self.m;
        if !m.is_relative(slot) {
            return self.load(to, m.fp, m.offset(slot));
        }
        self.load(m.scratch[1], m.fp, m.offset(slot));
        self.words_above(to, m.fp, m.scratch[1]);
    }
}
