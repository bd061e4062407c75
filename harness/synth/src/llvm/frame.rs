//! Plans a function's frame as llc would.
//!
//! ```text
//! caller's sp ->  return address, if the call pushed it
//!                 saved registers
//!                 padding, if realigned
//!                 locals
//!                 slots
//!                 room for arguments, unless they are pushed
//!                 allocas, then pushed arguments
//! ```

use framecheck_recording::Arch;

use super::convention::Convention;
use super::needs::Needs;
use crate::case::Function;
use crate::emit::Reg;
use crate::exidx;

/// Registers that one instruction saves.
pub(super) struct Group {
    /// From the lowest address up.
    pub registers: Vec<Reg>,
    /// How far the instruction lowers the stack pointer.
    pub pushes: u32,
    /// How far the first register is below the caller's stack pointer.
    pub depth: u32,
}

/// Where a value is kept.
#[derive(Clone, Copy)]
pub(super) enum Home {
    Register(Reg),
    Slot(u32),
}

pub(super) struct Frame {
    pub convention: Convention,
    pub groups: Vec<Group>,
    /// How far the frame pointer is below the caller's stack pointer.
    pub frame_pointer: Option<u32>,
    /// Points at the slots of a frame that is both realigned and dynamic.
    pub base_pointer: Option<Reg>,
    pub realign: Option<u32>,
    pub dynamic: bool,
    pub probe: bool,
    pub signs: bool,
    /// Bytes at the bottom of the frame for stack arguments.
    pub outgoing: u32,
    /// How far the stack pointer is lowered after the saves.
    pub allocated: u32,
    /// Bytes of the frame that lie below the stack pointer.
    red_zone: u32,
    /// Saved registers that are filled with junk.
    pub junk: Vec<Reg>,
    /// Saved registers that hold values.
    pool: Vec<Reg>,
    /// Slots before those that take values for which the pool is too small.
    slots: u32,
    /// The slot at which the locals start, if there are any.
    pub locals: Option<u32>,
}

impl Frame {
    pub fn plan(convention: Convention, function: &Function) -> Self {
        let needs = Needs::of(&function.body);
        let realign = (function.align > convention.stack_alignment).then_some(function.align);
        let keeps_fp = function.frame_pointer || needs.frame_pointer || needs.dynamic || realign.is_some();
        // Without a frame pointer that register is used first, so that it soon
        // holds something else.
        let mut free =
            (!keeps_fp).then_some(convention.fp).into_iter().chain(convention.preserved.iter().copied());
        let base_pointer = if needs.dynamic && realign.is_some() { free.next() } else { None };
        let junk: Vec<_> = free.by_ref().take(function.saves as usize).collect();
        let pool: Vec<_> = free.take(needs.registers as usize).collect();
        let saved = keeps_fp
            .then_some(convention.fp)
            .into_iter()
            .chain(base_pointer)
            .chain(junk.iter().chain(&pool).copied());

        let words = needs.slots + needs.registers - pool.len() as u32;
        let reserves = convention.link.is_some() && !needs.dynamic;
        let outgoing = if reserves { needs.args * convention.word } else { 0 };
        let link = convention.link.filter(|_| needs.calls || keeps_fp);
        let mut frame = Self {
            convention,
            groups: Vec::new(),
            frame_pointer: None,
            base_pointer,
            realign,
            dynamic: needs.dynamic,
            probe: function.probe,
            signs: function.sign_return && convention.arch == Arch::Aarch64,
            outgoing,
            allocated: outgoing + words * convention.word + function.frame.next_multiple_of(convention.word),
            red_zone: 0,
            junk: junk.clone(),
            pool: pool.clone(),
            slots: needs.slots,
            locals: (function.frame > 0).then_some(words),
        };
        match convention.arch {
            Arch::X86_64 => frame.push_each(saved, needs),
            Arch::Aarch64 => frame.store_pairs(saved.chain(link).collect()),
            Arch::Arm => frame.push_list(saved.chain(link).collect()),
        }
        frame.frame_pointer = keeps_fp.then(|| frame.depth_of(convention.fp)).flatten();
        frame
    }

    /// x86_64: one push for each register. A leaf keeps up to 128 bytes in the
    /// red zone and need not align the stack.
    fn push_each(&mut self, saved: impl Iterator<Item = Reg>, needs: Needs) {
        self.groups = (saved.zip(2..))
            .map(|(reg, words)| Group { registers: vec![reg], pushes: 8, depth: 8 * words })
            .collect();
        if needs.calls || !self.is_fixed() {
            self.align_allocation();
        } else if !self.probe {
            self.red_zone = self.allocated.min(128);
            self.allocated -= self.red_zone;
        }
    }

    /// aarch64: pairs from the frame record upwards, so the frame pointer need
    /// not be near the caller's stack pointer. A small frame is made by one
    /// subtraction; otherwise the first store moves the stack pointer.
    fn store_pairs(&mut self, mut saved: Vec<Reg>) {
        saved.sort_by_key(|reg| (*reg < self.convention.fp, *reg));
        let size = (8 * saved.len() as u32).next_multiple_of(16);
        let pairs = saved.chunks(2).zip(0..).map(|(pair, index)| Group {
            registers: pair.into(),
            pushes: if index == 0 { size } else { 0 },
            depth: size - 16 * index,
        });
        self.groups = pairs.collect();
        self.align_allocation();
        let whole = self.depth();
        if self.is_fixed() && size > 0 && self.allocated > 0 && whole < 512 {
            self.groups[0].pushes = 0;
            self.groups.insert(0, Group { registers: Vec::new(), pushes: whole, depth: whole });
            self.allocated = 0;
        }
    }

    /// arm: one push of them all.
    fn push_list(&mut self, mut registers: Vec<Reg>) {
        registers.sort_unstable();
        let size = 4 * registers.len() as u32;
        self.groups.extend((size > 0).then_some(Group { registers, pushes: size, depth: size }));
        self.align_allocation();
    }

    /// What `.ARM.exidx` says of the frame.
    pub fn body(&self) -> exidx::Body {
        let from = self.frame_pointer.unwrap_or(self.depth());
        exidx::Body {
            base: self.frame_pointer.map(|_| self.convention.fp),
            offset: from.cast_signed() - self.saved_depth().cast_signed(),
            saved: self.groups.iter().flat_map(|group| group.registers.clone()).collect(),
        }
    }

    fn align_allocation(&mut self) {
        self.allocated = match self.realign {
            Some(alignment) => self.allocated.max(1).next_multiple_of(alignment),
            None => self.depth().next_multiple_of(self.convention.stack_alignment) - self.saved_depth(),
        };
    }

    fn depth_of(&self, wanted: Reg) -> Option<u32> {
        self.groups.iter().find_map(|group| {
            let index = group.registers.iter().position(|reg| *reg == wanted)?;
            Some(group.depth - index as u32 * self.convention.word)
        })
    }

    /// Whether the stack pointer is a constant distance below the caller's.
    pub fn is_fixed(&self) -> bool {
        !self.dynamic && self.realign.is_none()
    }

    /// How far below the caller's stack pointer a function starts.
    pub fn entry_depth(&self) -> u32 {
        if self.convention.arch.link().is_some() { 0 } else { self.convention.word }
    }

    /// The stack pointer's depth after the saves.
    pub fn saved_depth(&self) -> u32 {
        self.entry_depth() + self.groups.iter().map(|group| group.pushes).sum::<u32>()
    }

    /// The stack pointer's depth in the body of a fixed frame.
    pub fn depth(&self) -> u32 {
        self.saved_depth() + self.allocated
    }

    /// The size that the stack map records.
    pub fn stack_size(&self) -> Option<u32> {
        self.is_fixed().then(|| self.depth() - self.entry_depth())
    }

    /// The home of the `index`th value that wants a register.
    pub fn register(&self, index: u32) -> Home {
        match index.checked_sub(self.pool.len() as u32) {
            None => Home::Register(self.pool[index as usize]),
            Some(spill) => Home::Slot(self.slots + spill),
        }
    }

    /// The base register and offset of a slot, with `pushed` bytes of arguments
    /// on the stack.
    pub fn slot(&self, index: u32, pushed: u32) -> (Reg, i32) {
        let offset =
            (self.outgoing + index * self.convention.word).cast_signed() - self.red_zone.cast_signed();
        match (self.base_pointer, self.frame_pointer) {
            (Some(base), _) => (base, offset),
            (None, Some(depth)) if self.realign.is_none() => {
                (self.convention.fp, offset - (self.depth() - depth).cast_signed())
            }
            _ => (self.convention.sp, offset + pushed.cast_signed()),
        }
    }
}
