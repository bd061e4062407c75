//! PyPy's registers, and the instruction sequences that its assemblers have names for.

use framecheck_recording::Arch;

use super::memory::{Field, Global};
use super::unit::{Part, Unit};
use crate::emit::{Label, Masm, Op, Origin, Reg};
use crate::{Change, Role, native};

/// The registers of one back end.
#[derive(Clone, Copy)]
pub(super) struct Machine {
    pub arch: Arch,
    pub word: i32,
    pub sp: Reg,
    /// In a trace, it holds the jitframe.
    pub fp: Reg,
    /// It holds the target of a far jump or call.
    pub ip: Reg,
    pub result: Reg,
    /// C's first four arguments, which nothing is kept in between statements.
    pub args: [Reg; 4],
    /// Two such that `work` leaves alone.
    pub scratch: [Reg; 2],
    /// Some that C preserves. It has the jitframe in the first.
    pub kept: [Reg; 5],
}

impl Machine {
    pub fn of(arch: Arch) -> Self {
        let (ip, scratch, kept) = match arch {
            Arch::X86_64 => (11, [0, 11], [3, 12, 13, 14, 15]),
            Arch::Aarch64 => (16, [0, 1], [19, 20, 21, 22, 23]),
            Arch::Arm => (12, [0, 1], [4, 5, 6, 7, 8]),
        };
        let (word, sp, fp) = (arch.word() as i32, arch.sp() as Reg, arch.fp() as Reg);
        Self { arch, word, sp, fp, ip, result: 0, args: native::arguments(arch), scratch, kept }
    }

    pub fn offset(&self, field: Field) -> i32 {
        field as i32 * self.word
    }
}

impl Masm for Unit<'_> {
    fn emit(&mut self, op: Op) {
        self.program.emit(op);
    }
}

impl Unit<'_> {
    /// Instructions of ARM's.
    pub fn encode_all(&mut self, instructions: &[u32]) {
        instructions.iter().for_each(|it| self.encoded(*it));
    }

    /// Adds an operation in another role than the current one.
    pub fn emit_as(&mut self, role: Role, op: Op) {
        self.program.emit_from(op, Origin { role, ..self.program.origin });
    }

    /// Adds an operation of one instruction, which may change the call path.
    pub fn emit_changing(&mut self, change: Option<Change>, op: Op) {
        self.emit_as(change.map_or(self.program.origin.role, Role::Changes), op);
    }

    pub fn mov(&mut self, to: Reg, from: Reg) {
        match self.m.arch {
            Arch::Aarch64 if ![to, from].contains(&self.m.sp) => {
                self.encoded(0xaa00_03e0 | u32::from(from) << 16 | u32::from(to));
            }
            _ => self.add(to, from, 0),
        }
    }

    pub fn sum(&mut self, to: Reg, left: Reg, right: Reg) {
        self.mov(to, left);
        self.emit(Op::Index { to, base: to, index: right, shift: 0, down: false });
    }

    pub fn push(&mut self, registers: &[Reg]) {
        let bytes = registers.len() as u32 * self.m.word as u32;
        self.emit(Op::Push { registers: registers.into(), bytes, offset: 0 });
    }

    pub fn pop_op(&self, registers: &[Reg]) -> Op {
        Op::Pop { registers: registers.into(), bytes: registers.len() as u32 * self.m.word as u32, offset: 0 }
    }

    /// Loads an address. On arm it lies in the instruction stream, as it does in a build for ARMv6.
    pub fn load_int(&mut self, to: Reg, value: u32) {
        if self.m.arch == Arch::Arm {
            // ldr to, [pc]; mov pc, pc
            self.encode_all(&[0xe59f_0000 | u32::from(to) << 12, 0xe1a0_f00f]);
            self.emit_as(Role::Data, Op::Encoded(value.to_le_bytes().into()));
        } else {
            self.emit(Op::Constant { to, value });
        }
    }

    /// Loads all 64 bits of an address into `ip`, where there are that many.
    pub fn load_ip(&mut self, value: u32) {
        match self.m.arch {
            Arch::X86_64 => {
                self.emit(Op::Encoded([&[0x49, 0xbb], &u64::from(value).to_le_bytes()[..]].concat()))
            }
            // movz x16, then three of movk
            Arch::Aarch64 => self.encode_all(&[
                0xd280_0010 | (value & 0xffff) << 5,
                0xf2a0_0010 | (value >> 16) << 5,
                0xf2c0_0010,
                0xf2e0_0010,
            ]),
            Arch::Arm => self.load_int(self.m.ip, value),
        }
    }

    pub fn global(&self, global: Global) -> u32 {
        self.globals + global as u32 * self.m.word as u32
    }

    pub fn get(&mut self, to: Reg, global: Global) {
        self.load_int(to, self.global(global));
        self.load(to, to, 0);
    }

    /// Spoils both scratch registers.
    pub fn assign(&mut self, global: Global, value: u32) {
        let [from, base] = self.m.scratch;
        self.emit(Op::Constant { to: from, value });
        self.emit(Op::Constant { to: base, value: self.global(global) });
        self.store(from, base, 0);
    }

    pub fn set_arguments(&mut self, values: &[u32]) {
        self.m.args.into_iter().zip(values).for_each(|(to, &value)| self.emit(Op::Constant { to, value }));
    }

    /// Makes a call, and returns the label of its return address.
    pub fn call(&mut self, op: Op, change: Option<Change>) -> Label {
        self.emit_changing(change, op);
        let label = self.program.here();
        self.return_addresses.push(label);
        label
    }

    /// Generated code calls everything through `ip`.
    pub fn far_call(&mut self, target: Label, change: Option<Change>) {
        self.load_ip(self.address(target));
        self.call(Op::CallTo(self.m.ip), change);
    }

    pub fn far_jump(&mut self, target: Label, change: Option<Change>) {
        self.load_ip(self.address(target));
        self.emit_changing(change, Op::JumpTo(self.m.ip));
    }

    /// The label of a trap, for a branch that the case never takes.
    pub fn never(&mut self) -> Label {
        self.in_part(Part::OutOfLine, |unit| {
            let label = unit.program.here();
            unit.emit(Op::Trap);
            label
        })
    }

    /// Adds `object` to the block's GC table. Returns its address, and its distance from the
    /// next operation.
    fn add_to_table(&mut self, object: u32) -> (u32, u32) {
        let (here, word, block) = (self.program.here(), self.m.word as u32, self.block());
        block.table.push(object);
        let (entry, below) = (block.entry, block.table.len() as u32 * word);
        let address = self.address(entry) - below;
        (address, address.wrapping_sub(self.address(here)))
    }

    /// Loads `object` from the GC table into the register that it returns.
    pub fn load_from_table(&mut self, object: u32) -> Reg {
        let ((address, distance), ip) = (self.add_to_table(object), self.m.ip);
        match (self.m.arch, self.block().is_long) {
            (Arch::X86_64, _) => {
                // mov rax, [rip + distance]
                self.encoded_with(&[0x48, 0x8b, 0x05], distance.wrapping_sub(7).cast_signed());
                return self.m.result;
            }
            (_, true) => {
                self.load_int(ip, address);
                self.load(ip, ip, 0);
            }
            // ldr x16, distance
            (Arch::Aarch64, _) => self.encoded(0x5800_0010 | (distance >> 2 & 0x7ffff) << 5),
            // ldr ip, [pc, #distance]
            (Arch::Arm, _) => self.encoded(0xe51f_c000 | 8u32.wrapping_sub(distance) & 0xfff),
        }
        ip
    }

    pub fn push_from_table(&mut self, object: u32) {
        if self.m.arch == Arch::X86_64 {
            let (_, distance) = self.add_to_table(object);
            // push qword [rip + distance]
            self.encoded_with(&[0xff, 0x35], distance.wrapping_sub(6).cast_signed());
        } else {
            let reg = self.load_from_table(object);
            self.push(&[reg]);
        }
    }
}
