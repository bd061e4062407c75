//! What a function's body asks of its frame.

use crate::case::{Action, Held, Statement, Way};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Needs {
    /// The most values that want a preserved register at one time.
    pub registers: u32,
    /// The most stack slots in use at one time.
    pub slots: u32,
    /// The most stack arguments of any call.
    pub args: u32,
    pub calls: bool,
    pub dynamic: bool,
    /// llc gives a frame pointer to a function with a stackmap or patchpoint.
    pub frame_pointer: bool,
    /// That follows the epilogue, where the rows say that there is a frame.
    pub has_cold_block: bool,
}

impl Needs {
    pub fn of(block: &[Statement]) -> Self {
        block.iter().map(|statement| Self::of_action(&statement.action)).fold(Self::default(), Self::or)
    }

    fn of_action(action: &Action) -> Self {
        let [first, second] = action.blocks();
        let mut needs = Self::of(first).or(Self::of(second));
        match action {
            Action::Loop { count: 0, .. } => needs = Self::default(),
            Action::Loop { .. } => needs.registers += 1,
            Action::Hold { values, .. } => {
                for value in values {
                    match value {
                        Held::Register => needs.registers += 1,
                        Held::Slot | Held::Address => needs.slots += 1,
                        Held::Pointer => needs.slots += 2,
                        Held::Constant(_) => {}
                    }
                }
            }
            Action::Call { way, args, .. } => {
                (needs.calls, needs.args, needs.frame_pointer) = (true, *args, *way == Way::Patchable)
            }
            Action::Enter(_) => needs.calls = true,
            Action::If { is_cold: true, .. } => needs.has_cold_block = true,
            Action::Alloca(_) => needs.dynamic = true,
            Action::Safepoint => needs.frame_pointer = true,
            _ => {}
        }
        needs
    }

    fn or(self, other: Self) -> Self {
        Self {
            registers: self.registers.max(other.registers),
            slots: self.slots.max(other.slots),
            args: self.args.max(other.args),
            calls: self.calls || other.calls,
            dynamic: self.dynamic || other.dynamic,
            frame_pointer: self.frame_pointer || other.frame_pointer,
            has_cold_block: self.has_cold_block || other.has_cold_block,
        }
    }
}
