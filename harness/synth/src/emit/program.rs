//! The operations that dialects lower to.

use crate::Role;

/// A general register, by its DWARF number.
pub(crate) type Reg = u8;

/// A place in the code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Label(pub(super) usize);

/// An unsigned comparison.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Test {
    NotEqual,
    Above,
    AtMost,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Operand {
    Register(Reg),
    Number(u32),
}

/// One step of a program. It may take several instructions, but at most the
/// last of them moves the stack pointer or saves a register.
#[derive(Clone, Debug)]
pub(crate) enum Op {
    Label(Label),
    /// Pads to where a function may start.
    Align,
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
    /// Lowers the stack pointer by `bytes`, and stores registers from there up.
    Push {
        registers: Vec<Reg>,
        bytes: u32,
    },
    /// Undoes a [`Op::Push`].
    Pop {
        registers: Vec<Reg>,
        bytes: u32,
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
}

impl Origin {
    pub const START_UP: Self = Self { scope: None, line: 0, role: Role::Body, puts: None };
}

/// Operations in order.
pub(crate) struct Program {
    pub(super) ops: Vec<(Op, Origin)>,
    pub(super) labels: usize,
    /// Given to the operations that are added next.
    pub origin: Origin,
}

impl Program {
    pub fn new() -> Self {
        Self { ops: Vec::new(), labels: 0, origin: Origin::START_UP }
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

    pub fn new_label(&mut self) -> Label {
        self.labels += 1;
        Label(self.labels - 1)
    }

    /// A label for the next operation.
    pub fn here(&mut self) -> Label {
        let label = self.new_label();
        self.emit(Op::Label(label));
        label
    }
}
