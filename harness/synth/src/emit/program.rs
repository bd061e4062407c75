//! The operations that dialects lower to.

use std::ops::Range;

use crate::witness::Scope;
use crate::{Name, Role};

/// A general register, by its DWARF number.
pub(crate) type Reg = u8;

/// A place in the code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Label(pub(super) usize);

/// An unsigned comparison.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Test {
    Equal,
    NotEqual,
    Above,
    AtMost,
}

impl Test {
    pub fn opposite(self) -> Self {
        match self {
            Self::Equal => Self::NotEqual,
            Self::NotEqual => Self::Equal,
            Self::Above => Self::AtMost,
            Self::AtMost => Self::Above,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Operand {
    Register(Reg),
    Number(u32),
    /// The word at a base and an offset. Only x86_64 can compare with one.
    Memory(Reg, i32),
}

/// A part of a word that a load extends.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Width {
    Byte,
    SignedByte,
    Half,
}

/// One step of a program. It may take several instructions, but at most the
/// last of them moves the stack pointer or saves a register. So a dialect
/// splits a large move of the stack pointer, with `immediate_steps`.
#[derive(Clone, Debug)]
pub(crate) enum Op {
    Label(Label),
    /// Pads to where a function may start. On arm it picks the instruction set.
    Begin {
        thumb: bool,
    },
    /// One instruction that spoils a free register. The number picks it.
    Work(u32),
    /// The shadow of a stack map: one instruction that does nothing.
    Nop,
    Constant {
        to: Reg,
        value: u32,
    },
    AddressOf {
        to: Reg,
        label: Label,
    },
    Add {
        to: Reg,
        from: Reg,
        amount: i32,
    },
    Subtract {
        to: Reg,
        right: Reg,
    },
    AlignDown {
        reg: Reg,
        alignment: u32,
    },
    Load {
        to: Reg,
        base: Reg,
        offset: i32,
    },
    Store {
        from: Reg,
        base: Reg,
        offset: i32,
    },
    /// Lowers the stack pointer by `bytes`, and stores registers from `offset` above
    /// it. Only aarch64 can do one without the other.
    Push {
        registers: Vec<Reg>,
        bytes: u32,
        offset: u32,
    },
    /// Undoes a [`Op::Push`]. On arm, popping the pc returns.
    Pop {
        registers: Vec<Reg>,
        bytes: u32,
        offset: u32,
    },
    Compare(Reg, Operand),
    Branch(Test, Label),
    Jump(Label),
    JumpTo(Reg),
    Call(Label),
    CallTo(Reg),
    /// A call through a scratch register, in the form that LLVM gives a
    /// patchpoint.
    PatchableCall(Label),
    Return,
    /// Signs the link register, on aarch64.
    Sign,
    /// Undoes a [`Op::Sign`].
    Authenticate,
    /// On arm: up to four operations of one instruction each, which run only if
    /// the last comparison passes the test.
    Conditionally(Test, Vec<Op>),
    /// Calls `nanosleep` with the `timespec` at this address.
    Sleep {
        timespec: u32,
    },
    /// `to = base + (index << shift)`, or minus if `down`. x86_64 may spoil `index`.
    Index {
        to: Reg,
        base: Reg,
        index: Reg,
        shift: u32,
        down: bool,
    },
    /// Keeps the sign.
    ShiftRight(Reg, u32),
    /// Aligns down in one instruction. x86_64 needs equal registers, and aarch64
    /// cannot read the stack pointer.
    Mask {
        to: Reg,
        from: Reg,
        alignment: u32,
    },
    LoadPart {
        to: Reg,
        base: Reg,
        offset: u8,
        width: Width,
    },
    /// Copies a register if the last comparison passes the test.
    Select {
        test: Test,
        to: Reg,
        from: Reg,
    },
    /// Jumps to the address at a base and an offset.
    JumpVia(Reg, i32),
    /// Jumps to the address in a table of words, at an index.
    JumpByTable(Reg, Reg),
    /// One instruction that only one architecture has, or in one exact form.
    Encoded(Vec<u8>),
    /// An instruction that must never be reached.
    Trap,
    /// Pads to a multiple of this.
    Align(u32),
    /// Room for this many bytes of data.
    Reserve(u32),
    /// Ends the process.
    Exit,
}

/// Where an operation came from.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Origin {
    pub scope: Option<usize>,
    pub line: u32,
    pub role: Role,
    pub puts: Option<(u32, usize)>,
    pub uncarried: u16,
}

impl Origin {
    pub const START_UP: Self = Self { scope: None, line: 0, role: Role::Body, puts: None, uncarried: 0 };
}

/// Operations in order.
pub(crate) struct Program {
    pub(super) ops: Vec<(Op, Origin)>,
    /// For each label that starts a function, whether that is in Thumb.
    pub(super) labels: Vec<Option<bool>>,
    /// Given to the operations that are added next.
    pub origin: Origin,
    pub scopes: Vec<Scope>,
    serial: u32,
}

impl Program {
    pub fn new() -> Self {
        Self { ops: Vec::new(), labels: Vec::new(), origin: Origin::START_UP, scopes: Vec::new(), serial: 0 }
    }

    pub fn len(&self) -> usize {
        self.ops.len()
    }

    pub fn emit(&mut self, op: Op) {
        self.ops.push((op, self.origin));
    }

    /// Adds `op` with another origin than the current one.
    pub fn emit_from(&mut self, op: Op, origin: Origin) {
        self.ops.push((op, origin));
    }

    /// Makes the operations from `first` on conditional, if they fit an IT block.
    /// Otherwise it removes them and returns false.
    pub fn make_conditional(&mut self, first: usize, test: Test) -> bool {
        let (ops, origins): (Vec<_>, Vec<_>) =
            self.ops.drain(first..).filter(|(op, _)| !matches!(op, Op::Label(_))).unzip();
        let fits = (1..=4).contains(&ops.len());
        self.ops.extend(fits.then(|| (Op::Conditionally(test, ops), origins[0])));
        fits
    }

    /// Says that the operations from `first` on are a path that the case never takes.
    pub fn declare_dead(&mut self, first: usize) {
        self.ops[first..].iter_mut().for_each(|(_, origin)| origin.role = Role::Trap);
    }

    /// Takes out the operations from `first` on, for [`Program::append`].
    pub fn split_off(&mut self, first: usize) -> Vec<(Op, Origin)> {
        self.ops.split_off(first)
    }

    pub fn append(&mut self, ops: Vec<(Op, Origin)>) {
        self.ops.extend(ops);
    }

    /// Keeps only these runs of operations, in this order.
    pub fn arrange(&mut self, runs: impl IntoIterator<Item = Range<usize>>) {
        self.ops = runs.into_iter().flat_map(|run| &self.ops[run]).cloned().collect();
    }

    /// Gives what follows to a function, inlined into the current one if there
    /// is one. Metadata knows it as `id`.
    pub fn open_scope(&mut self, name: Name, id: u64) {
        let parent = self.origin.scope.replace(self.scopes.len()).map(|outer| (outer, self.origin.line));
        self.scopes.push(Scope { name, id, parent });
    }

    pub fn close_scope(&mut self) {
        self.origin.scope = self.origin.scope.and_then(|scope| Some(self.scopes[scope].parent?.0));
    }

    /// A number that it has not given before.
    pub fn next_serial(&mut self) -> u32 {
        self.serial += 1;
        self.serial
    }

    pub fn new_label(&mut self) -> Label {
        self.labels.push(None);
        Label(self.labels.len() - 1)
    }

    /// A label for the start of a function.
    pub fn new_entry(&mut self, thumb: bool) -> Label {
        self.labels.push(Some(thumb));
        Label(self.labels.len() - 1)
    }

    /// A label for the next operation.
    pub fn here(&mut self) -> Label {
        let label = self.new_label();
        self.emit(Op::Label(label));
        label
    }
}
