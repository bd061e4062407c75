//! Dart's registers, and the instruction sequences that its assembler has names for.

use framecheck_recording::Arch;

use super::unit::{Field, Unit};
use crate::emit::{Label, Masm, Op, Reg};
use crate::native;

/// The registers of one port (`runtime/vm/constants_{x64,arm64,arm}.h`).
#[derive(Clone, Copy)]
pub(super) struct Machine {
    pub arch: Arch,
    pub word: i32,
    pub sp: Reg,
    pub fp: Reg,
    pub link: Option<Reg>,
    pub thread: Reg,
    /// C's first four arguments, which nothing is kept in between statements.
    pub args: [Reg; 4],
    /// Two more such, which `work` leaves alone.
    pub scratch: [Reg; 2],
    /// What a dynamic call site expects of its receiver, and a runtime call's target.
    pub data: Reg,
    /// What the entry stub saves for C.
    pub preserved: &'static [Reg],
}

/// On aarch64: the machine's stack pointer, and where it waits during a call to C.
pub(super) const CSP: Reg = 31;
const SAVED_CSP: Reg = 25;
const ARM_PC: Reg = 15;

impl Machine {
    pub fn of(arch: Arch) -> Self {
        let (word, fp, link) = (arch.word() as i32, arch.fp() as Reg, arch.link().map(|link| link as Reg));
        let (sp, thread, scratch, data, preserved): (_, _, _, _, &[_]) = match arch {
            Arch::X86_64 => (7, 14, [0, 11], 3, &[15, 14, 13, 12, 3]),
            Arch::Aarch64 => (15, 26, [16, 9], 5, &[19, 20, 21, 22, 23, 24, 25, 26, 27, 28]),
            Arch::Arm => (13, 10, [4, 6], 9, &[10, 9, 8, 7, 6, 5, 4]),
        };
        Self { arch, word, sp, fp, link, thread, args: native::arguments(arch), scratch, data, preserved }
    }
}

impl Masm for Unit<'_> {
    fn emit(&mut self, op: Op) {
        self.program.emit(op);
    }
}

impl Unit<'_> {
    pub fn mov(&mut self, to: Reg, from: Reg) {
        match self.m.arch {
            Arch::Aarch64 if to != CSP && from != CSP => {
                self.encoded(0xaa00_03e0 | u32::from(from) << 16 | u32::from(to))
            }
            _ => self.add(to, from, 0),
        }
    }

    pub fn get(&mut self, to: Reg, field: Field) {
        self.load(to, self.m.thread, self.offset(field));
    }

    pub fn set(&mut self, field: Field, from: Reg) {
        self.store(from, self.m.thread, self.offset(field));
    }

    pub fn clear(&mut self, field: Field) {
        let [zero, _] = self.m.scratch;
        self.emit(Op::Constant { to: zero, value: 0 });
        self.set(field, zero);
    }

    /// Dart keeps no constants among its code, so an address comes from the pool.
    pub fn load_address(&mut self, to: Reg, label: Label) {
        let offset = self.pooled(label);
        self.load(to, self.m.thread, offset);
    }

    pub fn push(&mut self, reg: Reg) {
        match self.m.arch {
            // str reg, [x15, #-8]!
            Arch::Aarch64 => self.encoded(0xf81f_8de0 | u32::from(reg)),
            _ => self.emit(Op::Push { registers: vec![reg], bytes: self.m.word as u32, offset: 0 }),
        }
    }

    pub fn pop(&mut self, reg: Reg) {
        match self.m.arch {
            // ldr reg, [x15], #8
            Arch::Aarch64 => self.encoded(0xf840_85e0 | u32::from(reg)),
            _ => self.emit(Op::Pop { registers: vec![reg], bytes: self.m.word as u32, offset: 0 }),
        }
    }

    /// Saves the link register, where there is one, for a call without a frame.
    pub fn push_link(&mut self) {
        self.m.link.into_iter().for_each(|link| self.push(link));
    }

    pub fn pop_link(&mut self) {
        self.m.link.into_iter().for_each(|link| self.pop(link));
    }

    pub fn reserve(&mut self, sp: Reg, bytes: u32) {
        native::reserve(&mut self.program, self.m.arch, sp, bytes);
    }

    pub fn enter_frame(&mut self) {
        let Machine { sp, fp, .. } = self.m;
        match self.m.arch {
            Arch::X86_64 => self.push(fp),
            // stp x29, x30, [x15, #-16]!
            Arch::Aarch64 => self.encoded(0xa9bf_79fd),
            Arch::Arm => self.emit(Op::Push { registers: vec![fp, 14], bytes: 8, offset: 0 }),
        }
        // arm's is `add fp, sp, #0`.
        if self.m.arch == Arch::Arm { self.encoded(0xe28d_b000) } else { self.mov(fp, sp) }
    }

    pub fn leave_frame(&mut self) {
        let Machine { sp, fp, .. } = self.m;
        // arm's is `sub sp, fp, #0`.
        if self.m.arch == Arch::Arm {
            self.encoded(0xe24b_d000)
        } else {
            self.mov(sp, fp)
        }
        match self.m.arch {
            Arch::X86_64 => self.pop(fp),
            // ldp x29, x30, [x15], #16
            Arch::Aarch64 => self.encoded(0xa8c1_79fd),
            Arch::Arm => self.emit(Op::Pop { registers: vec![fp, 14], bytes: 8, offset: 0 }),
        }
    }

    /// The epilogue of a function. A stub leaves its frame and returns in two steps.
    pub fn leave_frame_and_return(&mut self) {
        if self.m.arch == Arch::Arm {
            self.encoded(0xe24b_d000);
            self.emit(Op::Pop { registers: vec![self.m.fp, ARM_PC], bytes: 8, offset: 0 });
        } else {
            self.leave_frame();
            self.emit(Op::Return);
        }
    }

    /// Makes a call, and returns the label of its return address.
    pub fn call(&mut self, op: Op) -> Label {
        self.emit(op);
        let label = self.program.here();
        self.return_addresses.push(label);
        label
    }

    /// Calls the address that the thread or the pool holds for `label`.
    pub fn call_pooled(&mut self, label: Label) -> Label {
        let offset = self.pooled(label);
        match self.m.link {
            Some(link) => {
                self.load(link, self.m.thread, offset);
                self.call(Op::CallTo(link))
            }
            // call [r14 + offset]
            None => self.call(Op::Encoded([&[0x41, 0xff, 0x96], &offset.to_le_bytes()[..]].concat())),
        }
    }

    /// Calls the C function in `target`, from inside a frame.
    pub fn call_c(&mut self, target: Reg) -> Label {
        let label = self.enter_c(target);
        self.leave_c();
        label
    }

    /// The part of that up to the call.
    pub fn enter_c(&mut self, target: Reg) -> Label {
        let sp = self.m.sp;
        self.emit(Op::Mask { to: sp, from: sp, alignment: 2 * self.m.word as u32 });
        if self.m.arch == Arch::Aarch64 {
            self.mov(SAVED_CSP, CSP);
            self.mov(CSP, sp);
        }
        self.call(Op::CallTo(target))
    }

    pub fn leave_c(&mut self) {
        if self.m.arch == Arch::Aarch64 {
            self.mov(self.m.sp, CSP);
            self.mov(CSP, SAVED_CSP);
        }
    }

    /// Moves aarch64's own stack pointer out of the way, so that a signal spoils no frame.
    pub fn park_csp(&mut self, thread: Reg) {
        if self.m.arch == Arch::Aarch64 {
            self.load(self.m.scratch[0], thread, self.offset(Field::ParkedSp));
            self.mov(CSP, self.m.scratch[0]);
        }
    }
}
