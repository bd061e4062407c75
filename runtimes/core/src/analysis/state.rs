//! The abstract machine: registers and stack slots that hold symbolic values.
//!
//! Only stores through the stack pointer or the initial frame pointer are tracked.
//! Other stores are taken not to hit a saved register, as every calling
//! convention requires, unless their base becomes the frame pointer.

use core::ops::Range;

use arrayvec::ArrayVec;

use super::value::{Loads, Symbol, Value};
use crate::lift::{Op, TEMPORARY};
use crate::registers::COUNT;
use crate::spans::Spans;
use crate::{Abi, Address, Reg, RegSet};

/// What has been stored through one of the ways into the stack.
#[derive(Clone, Debug, Default)]
struct Writes {
    /// Offsets that no longer hold their initial contents.
    dirty: Spans<i64, 4>,
    /// The registers whose initial values were stored.
    registers: RegSet,
}

/// What is known before one instruction.
#[derive(Clone, Debug)]
pub(super) struct State {
    abi: &'static Abi,
    registers: [Option<Value>; COUNT + 1],
    /// Stack words that were written with a known value, oldest first.
    slots: ArrayVec<(Value, Value), 24>,
    /// Through the initial stack pointer, a frame pointer, and a stack pointer that
    /// is related to neither.
    writes: [Writes; 3],
    /// The registers whose initial values have been the base of any other store.
    other_bases: RegSet,
    /// The return address, if a runtime may replace it where it is saved.
    watched: Option<Value>,
    /// A stack pointer that becomes unknown gets a new name.
    pub renames: bool,
    /// The flags say whether the stack pointer equals this register.
    sp_against: Option<Reg>,
}

impl State {
    /// Every register and stack word holds its initial value.
    pub fn initial(abi: &'static Abi) -> Self {
        Self {
            abi,
            registers: core::array::from_fn(|index| Some(Value::initial(Reg(index as u8)))),
            slots: ArrayVec::new(),
            writes: Default::default(),
            other_bases: RegSet::default(),
            watched: None,
            renames: false,
            sp_against: None,
        }
    }

    /// The state at a function's entry, where a pushed return address is the
    /// initial value of [`TEMPORARY`].
    pub fn at_entry(abi: &'static Abi) -> Self {
        let mut state = Self::initial(abi);
        if abi.link.is_none() {
            state.slots.push((Value::initial(abi.sp), Value::initial(TEMPORARY)));
        }
        state
    }

    pub fn abi(&self) -> &'static Abi {
        self.abi
    }

    pub fn get(&self, reg: Reg) -> Option<Value> {
        *self.registers.get(usize::from(reg.0))?
    }

    pub fn sp(&self) -> Option<Value> {
        self.get(self.abi.sp)
    }

    /// The address of the oldest stack slot that holds `value`.
    pub fn slot_holding(&self, value: Value) -> Option<Value> {
        self.slots_holding(value).next()
    }

    /// The addresses of all that do, oldest first.
    pub fn slots_holding(&self, value: Value) -> impl Iterator<Item = Value> {
        self.slots.iter().filter(move |(_, held)| *held == value).map(|(address, _)| *address)
    }

    /// The known value that has been stored at `address`.
    pub fn slot_contents(&self, address: Value) -> Option<Value> {
        self.slots.iter().find(|(slot, _)| *slot == address).map(|(_, value)| *value)
    }

    /// The registers whose initial values have been stored on the stack.
    pub fn saved(&self) -> RegSet {
        RegSet(self.writes.iter().fold(0, |set, writes| set | writes.registers.0))
    }

    /// Tracks a word that holds `value` from the start, so as to notice its release.
    pub fn note_slot(&mut self, address: Value, value: Value) {
        let _ = self.slots.try_push((address, value));
    }

    /// From now on, whatever overwrites the saved `return_address` takes its place,
    /// and a stack pointer that becomes unknown can be renamed.
    pub fn watch(&mut self, return_address: Value) {
        (self.watched, self.renames) = (Some(return_address), true);
    }

    /// Gives the stack pointer a name of its own, so that what is pushed from here
    /// on can be tracked. That is done only where it is unknown, unless `always`.
    pub fn rename_sp(&mut self, at: Address, always: bool) {
        if self.renames && (always || self.sp().is_none()) {
            let symbol = Symbol::Renamed(at.0 as u16);
            self.forget(|value| value.symbol == symbol);
            self.set(self.abi.sp, Some(Value { symbol, offset: 0 }));
        }
    }

    fn forget(&mut self, is_stale: impl Fn(Value) -> bool) {
        self.registers.iter_mut().for_each(|held| *held = held.filter(|value| !is_stale(*value)));
        self.slots.retain(|(address, value)| !is_stale(*address) && !is_stale(*value));
    }

    fn set(&mut self, reg: Reg, value: Option<Value>) {
        if reg == self.abi.sp || self.sp_against == Some(reg) {
            self.sp_against = None;
        }
        let grows = || Some(value?.minus(self.sp()?)? <= 0);
        if reg == self.abi.sp
            && let Some(sp) = value
            && grows() != Some(true)
        {
            self.release_below(sp);
        }
        if let Some(slot) = self.registers.get_mut(usize::from(reg.0)) {
            *slot = value;
        }
    }

    fn release_below(&mut self, sp: Value) {
        self.slots.retain(|(address, _)| address.minus(sp).is_none_or(|above| above >= 0));
    }

    /// Whether `address` counts from the initial stack or frame pointer.
    pub fn is_on_stack(&self, address: Value) -> bool {
        matches!(self.way(address), Some(0 | 1))
    }

    /// Which of [`State::writes`] covers `address`.
    fn way(&self, address: Value) -> Option<usize> {
        match address.symbol {
            Symbol::Register(reg) if reg == self.abi.sp => Some(0),
            Symbol::Register(reg) if self.abi.frame_pointers.contains(reg) => Some(1),
            Symbol::Renamed(_) => Some(2),
            symbol => self.sp().filter(|sp| sp.symbol == symbol && self.renames).map(|_| 2),
        }
    }

    /// The return address, if it is saved at `address`.
    fn return_address_at(&self, address: Value) -> Option<Value> {
        self.watched.filter(|watched| {
            self.slots_holding(*watched).find(|slot| self.way(*slot).is_some()) == Some(address)
        })
    }

    fn store(&mut self, address: Option<Value>, size: u16, mut value: Option<Value>) {
        let Some((address, way)) = address.and_then(|address| Some((address, self.way(address)?))) else {
            // A runtime may have kept a caller's value off the stack.
            self.slots.retain(|(slot, _)| Some(*slot) != address);
            if let Some(Value { symbol: Symbol::Register(base), .. }) = address {
                self.other_bases = self.other_bases.with(base);
            }
            // Around a call, it may keep its stack pointer, or a whole frame record, there.
            let is_kept = self.watched.is_some()
                && [self.sp(), self.watched, Some(Value::initial(self.abi.fp))].contains(&value);
            if let Some(slot) = address.zip(value).filter(|_| is_kept) {
                let _ = self.slots.try_push(slot);
            }
            return;
        };
        if let Some(replaced) = self.return_address_at(address).filter(|old| value != Some(*old)) {
            self.forget(|held| held == replaced);
            value = Some(replaced);
        }
        let word = i32::from(self.abi.word);
        let overlaps = |slot: Value| slot.minus(address).is_some_and(|at| -word < at && at < size.into());
        self.slots.retain(|(slot, _)| !overlaps(*slot));
        self.writes[way].dirty.insert(bytes(address, size));
        if let Some(value) = value.filter(|value| value.as_number().is_none()) {
            if let Symbol::Register(reg) = value.symbol {
                self.writes[way].registers = self.writes[way].registers.with(reg);
            }
            // With no room a word is merely dirty. Code that saves every register must not
            // crowd out the frame pointer with free ones.
            let is_free = |value: Value| {
                matches!(value.symbol, Symbol::Register(reg) if !self.abi.preserved.with(self.abi.sp).contains(reg)
        && reg != self.abi.link.unwrap_or(TEMPORARY))
            };
            if self.slots.is_full()
                && !is_free(value)
                && let Some(free) = self.slots.iter().rposition(|(_, held)| is_free(*held))
            {
                self.slots.remove(free);
            }
            let _ = self.slots.try_push((address, value));
        }
    }

    /// The word at `address`.
    pub fn load(&self, address: Value, loads: &mut Loads) -> Option<Value> {
        if let Some(value) = self.slot_contents(address) {
            return Some(value);
        }
        let way = self.way(address);
        let dead = way == Some(0) && address.offset < -i32::from(self.abi.red_zone);
        let dirty =
            way.is_some_and(|way| self.writes[way].dirty.overlaps(&bytes(address, self.abi.word.into())));
        // libffi builds a frame record through another register, and then points to it.
        let is_record = |base| {
            !self.renames
                && self.other_bases.contains(base)
                && self.get(self.abi.fp).is_some_and(|fp| fp.symbol == address.symbol)
        };
        if dead || dirty || matches!(address.symbol, Symbol::Register(base) if is_record(base)) {
            None
        } else {
            loads.contents(address)
        }
    }

    /// The registers that may have been stored at `address` under another name.
    ///
    /// The distance between the initial stack and frame pointers is unknown, so
    /// a word that is loaded through one may have been stored through the other.
    pub fn possibly_stored_at(&self, address: Value) -> RegSet {
        let way = self.way(address);
        let others = self.writes.iter().enumerate().filter(|(index, _)| Some(*index) != way);
        RegSet(others.fold(0, |set, (_, writes)| set | writes.registers.0))
    }

    pub fn execute(&mut self, op: Op, loads: &mut Loads) {
        let sum = |reg, offset| self.get(reg)?.plus(offset);
        match op {
            Op::Set { to, from, offset } => self.set(to, sum(from, offset)),
            Op::Constant { to, value } => self.set(to, self.number(value)),
            Op::Combine { to, left, right, subtract } => {
                let amount = self.get(right).and_then(|amount| i32::try_from(amount.as_number()?).ok());
                let amount =
                    amount.and_then(|amount| if subtract { amount.checked_neg() } else { Some(amount) });
                let result = amount.and_then(|amount| sum(left, amount));
                // Popping an unknown amount may release any slot.
                if let Some(sp) = self.sp().filter(|_| to == self.abi.sp && !subtract && result.is_none()) {
                    self.slots.retain(|(address, _)| address.symbol != sp.symbol);
                }
                self.set(to, result);
            }
            Op::Load { to, base, offset } => {
                // A context switch loads its return address from the heap. Other
                // such loads are of no use, and must leave room for the stack's.
                let wanted = |address: &Value| {
                    base == self.abi.sp || self.is_on_stack(*address) || loads.has_room_to_spare()
                };
                let address = sum(base, offset);
                let value = address.filter(wanted).and_then(|address| self.load(address, loads));
                // A switch to a stack pointer that is kept elsewhere leaves every frame behind.
                let is_switch =
                    to == self.abi.sp && self.watched.is_some() && base != to && base != self.abi.fp;
                if is_switch
                    && address.is_none_or(|address| {
                        self.way(address).is_some() || self.slot_contents(address).is_none()
                    })
                {
                    self.slots.clear();
                }
                self.set(to, value);
            }
            Op::Store { from, base, offset } => {
                self.store(sum(base, offset), self.abi.word.into(), self.get(from))
            }
            Op::Overwrite { base, offset, size } => self.store(sum(base, offset), size, None),
            Op::Insert { to, shift, half } => {
                let insert = |old: i64| old & !(0xffff << shift) | i64::from(half) << shift;
                self.set(to, self.get(to).and_then(|old| self.number(insert(old.as_number()?))));
            }
            // Whoever can read the code turns a literal into a constant first.
            Op::Clobber(to) | Op::Literal { to, .. } => self.set(to, None),
            Op::ClobberAll(registers) => registers.iter().for_each(|reg| self.set(reg, None)),
            Op::Flags { sp_against } => self.sp_against = sp_against,
        }
    }

    /// A 32-bit register's number is kept with its sign extended.
    fn number(&self, value: i64) -> Option<Value> {
        Value::number(if self.abi.word == 4 { (value as i32).into() } else { value })
    }

    /// The effect of a call that follows the convention.
    pub fn call(&mut self) {
        for reg in RegSet(!self.abi.preserved.with(self.abi.sp).0).iter() {
            self.set(reg, None);
        }
        self.sp_against = None;
        if let Some(sp) = self.sp() {
            self.release_below(sp);
        }
    }

    /// Whether the link register has been reloaded from a slot that has since
    /// been released. Only an epilogue does that.
    pub fn has_popped_link(&self, loads: &Loads) -> bool {
        let distance = || loads.address(self.get(self.abi.link?)?.symbol)?.minus(self.sp()?);
        distance().is_some_and(|distance| distance < 0)
    }

    /// Learns that the last comparison found equality. This is what recovers
    /// the stack pointer after a loop of stack probes.
    pub fn assume_equal(&mut self) {
        if let Some(limit) = self.sp_against.and_then(|reg| self.get(reg)) {
            self.set(self.abi.sp, Some(limit));
        }
    }

    /// Whether the two cannot both be states of one instruction of a fixed
    /// frame.
    pub fn contradicts(&self, other: &Self) -> bool {
        let distance = || self.sp()?.minus(other.sp()?);
        distance().is_some_and(|distance| distance != 0)
    }

    /// Keeps what also holds in `other`, and returns whether anything was lost.
    pub fn join(&mut self, other: &Self) -> bool {
        let mut changed = false;
        for (mine, theirs) in self.registers.iter_mut().zip(&other.registers) {
            changed |= mine != theirs && mine.take().is_some();
        }
        changed |= self.sp_against != other.sp_against && self.sp_against.take().is_some();
        changed |= other.other_bases.0 & !self.other_bases.0 != 0;
        self.other_bases.0 |= other.other_bases.0;
        let slots = self.slots.len();
        self.slots.retain(|slot| other.slots.contains(slot));
        changed |= self.slots.len() != slots;
        for (mine, theirs) in self.writes.iter_mut().zip(&other.writes) {
            changed |= theirs.registers.0 & !mine.registers.0 != 0;
            mine.registers.0 |= theirs.registers.0;
            for span in theirs.dirty.iter() {
                changed |= mine.dirty.insert(span);
            }
        }
        changed
    }
}

fn bytes(address: Value, size: u16) -> Range<i64> {
    i64::from(address.offset)..i64::from(address.offset) + i64::from(size)
}
