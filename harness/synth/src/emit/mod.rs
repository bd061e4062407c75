//! Encodes architecture-neutral operations as machine code.

mod aarch64;
mod arm;
mod masm;
mod program;
mod x86_64;

use dynasmrt::relocations::Relocation;
use dynasmrt::{DynamicLabel, DynasmApi, DynasmError, DynasmLabelApi, VecAssembler};
use framecheck_recording::Arch;

pub(crate) use self::masm::Masm;
pub(crate) use self::program::{Label, Op, Operand, Origin, Program, Reg, Test, Width};
use crate::{Note, Role};

/// Machine code, and where everything in it went.
pub(crate) struct Assembled {
    pub bytes: Vec<u8>,
    pub notes: Vec<Note>,
    labels: Vec<u64>,
}

impl Assembled {
    pub fn address(&self, label: Label) -> u64 {
        self.labels[label.0]
    }
}

/// Encodes `program` to run at `base`.
pub(crate) fn assemble(arch: Arch, program: &Program, base: u64) -> Result<Assembled, DynasmError> {
    let pass = |labels: &[u64]| match arch {
        Arch::X86_64 => Assembler::run(program, base, labels, arch, x86_64::encode),
        Arch::Aarch64 => Assembler::run(program, base, labels, arch, aarch64::encode),
        Arch::Arm => Assembler::run(program, base, labels, arch, arm::encode),
    };
    // Absolute addresses are known only after one pass. They are encoded at a
    // fixed size, so the second moves nothing.
    pass(&pass(&vec![base; program.labels.len()])?.labels)
}

/// Splits `amount` into parts that one instruction each can add, largest first.
pub(crate) fn immediate_steps(arch: Arch, amount: u32) -> impl Iterator<Item = u32> {
    let step = move |left: u32| match arch {
        Arch::Aarch64 if left >= 4096 => left.min(0xff_f000) & !0xfff,
        Arch::Arm if left >= 256 => left & 0xff << (24 - left.leading_zeros()).next_multiple_of(2),
        _ => left,
    };
    std::iter::successors(Some(amount), move |left| Some(left - step(*left)).filter(|left| *left > 0))
        .map(step)
}

/// `hlt`, `dcps1` and `udf`. A stepper would take its own kind of trap for a stop.
fn trap(arch: Arch) -> &'static [u8] {
    match arch {
        Arch::X86_64 => &[0xf4],
        Arch::Aarch64 => &[0xa1, 0xd5, 0xbb, 0xd4],
        Arch::Arm => &[0xfd, 0xea, 0xfd, 0xe7],
    }
}

/// A dynasmrt assembler that notes where each instruction ends.
struct Assembler<'a, R: Relocation> {
    ops: VecAssembler<R>,
    base: u64,
    labels: Vec<DynamicLabel>,
    addresses: &'a [u64],
    notes: Vec<Note>,
    origin: Origin,
    entries: &'a [Option<bool>],
    /// On arm, the instruction set and the condition of what is emitted next.
    thumb: bool,
    condition: Option<u32>,
}

impl<'a, R: Relocation> Assembler<'a, R> {
    fn run(
        program: &'a Program,
        base: u64,
        addresses: &'a [u64],
        arch: Arch,
        encode: fn(&mut Self, &Op),
    ) -> Result<Assembled, DynasmError> {
        let mut ops = VecAssembler::new(base as usize);
        let labels = (0..program.labels.len()).map(|_| ops.new_dynamic_label()).collect();
        let mut assembler = Self {
            ops,
            base,
            labels,
            addresses,
            notes: Vec::new(),
            origin: Origin::START_UP,
            entries: &program.labels,
            thumb: false,
            condition: None,
        };
        let mut labels = vec![base; program.labels.len()];
        for (op, origin) in &program.ops {
            assembler.origin = *origin;
            match op {
                Op::Label(label) => {
                    labels[label.0] = assembler.here();
                    assembler.ops.dynamic_label(assembler.labels[label.0]);
                }
                Op::Align(alignment) => assembler.pad((*alignment).into(), 0),
                Op::Reserve(bytes) => assembler.put_bytes(&vec![0; *bytes as usize], Role::Data),
                Op::Encoded(bytes) => assembler.put_bytes(bytes, origin.role),
                Op::Trap => assembler.put_bytes(trap(arch), Role::Trap),
                op => encode(&mut assembler, op),
            }
            if let (Some(puts), Some(last)) = (origin.puts, assembler.notes.last_mut()) {
                last.puts = Some(puts);
            }
        }
        Ok(Assembled { bytes: assembler.ops.finalize()?, notes: assembler.notes, labels })
    }

    fn here(&self) -> u64 {
        self.base + self.ops.offset().0 as u64
    }

    fn label(&self, label: Label) -> DynamicLabel {
        self.labels[label.0]
    }

    fn address(&self, label: Label) -> u64 {
        self.addresses[label.0]
    }

    /// Whether a function is in Thumb; `None` for a label inside one.
    fn is_thumb(&self, label: Label) -> Option<bool> {
        self.entries[label.0]
    }

    /// Notes the bytes since the last note as one instruction.
    fn end_instruction(&mut self) {
        self.end(self.origin.role);
    }

    fn end(&mut self, role: Role) {
        let address = self.notes.last().map_or(self.base, |last| last.address + u64::from(last.length));
        let Origin { scope, line, uncarried, .. } = self.origin;
        self.notes.push(Note {
            address,
            length: (self.here() - address) as u32,
            role,
            line,
            puts: None,
            uncarried,
            scope,
            thumb: self.thumb,
        });
    }

    fn put_bytes(&mut self, bytes: &[u8], role: Role) {
        if !bytes.is_empty() {
            self.ops.extend(bytes);
            self.end(role);
        }
    }

    /// Fills up to a multiple of `alignment` with `byte`.
    fn pad(&mut self, alignment: u64, byte: u8) {
        let length = self.here().next_multiple_of(alignment) - self.here();
        self.put_bytes(&vec![byte; length as usize], Role::Padding);
    }
}
