//! Finds records by program counter, and gives their locations a meaning.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::vec::Vec;

use framecheck_core::{Address, Arch, Pc, PcKind};

use crate::{Function, Location, Place, Record, StackMap};

/// The intrinsic that made a record. No field of the record says.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    /// The offset is a return address.
    #[default]
    Statepoint,
    /// The offset is that of the instruction at which the values hold.
    Stackmap,
    /// The offset is the start of a patchable call.
    Patchpoint,
}

/// The kinds of records, by id. Any other id is a statepoint.
#[derive(Clone, Debug, Default)]
pub struct Kinds(BTreeMap<u64, Kind>);

impl Kinds {
    /// The kind of the records that have `id`.
    pub fn of(&self, id: u64) -> Kind {
        self.0.get(&id).copied().unwrap_or_default()
    }
}

impl FromIterator<(u64, Kind)> for Kinds {
    fn from_iter<I: IntoIterator<Item = (u64, Kind)>>(kinds: I) -> Self {
        Self(kinds.into_iter().collect())
    }
}

/// A record's locations, by their meaning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Operands<'a> {
    /// A statepoint's calling convention.
    pub convention: i64,
    /// A statepoint's flags.
    pub flags: i64,
    /// A statepoint's deopt operands, or all the operands of another kind.
    pub deopt: &'a [Location],
    /// Pointers into the GC heap, as (base, derived).
    pub gc_pairs: &'a [[Location; 2]],
    /// Stack slots that hold GC pointers.
    pub gc_allocas: &'a [Location],
}

/// A record in its context.
#[derive(Clone, Copy, Debug)]
pub struct CallSite<'a> {
    /// The function that it belongs to.
    pub function: &'a Function,
    /// The record.
    pub record: &'a Record,
    /// Its kind.
    pub kind: Kind,
}

impl<'a> CallSite<'a> {
    /// Splits the locations, or returns `None` if the record should be a
    /// statepoint and has not the shape of one.
    pub fn operands(&self) -> Option<Operands<'a>> {
        let locations = &self.record.locations[..];
        if self.kind != Kind::Statepoint {
            return Some(Operands { deopt: locations, ..Operands::default() });
        }
        let ([convention, flags, count], rest) = locations.split_first_chunk()?;
        let (deopt, roots) = rest.split_at_checked(count.constant()?.try_into().ok()?)?;
        // Nothing counts the pairs. Allocas follow them, and are Direct.
        let allocas = roots.iter().rev().take_while(|root| matches!(root.place, Place::Direct(..))).count();
        let paired = (roots.len() - allocas).next_multiple_of(2);
        let (pairs, gc_allocas) = roots.split_at_checked(paired)?;
        Some(Operands {
            convention: convention.constant()?,
            flags: flags.constant()?,
            deopt,
            gc_pairs: pairs.as_chunks().0,
            gc_allocas,
        })
    }
}

#[derive(Clone, Copy, Debug)]
struct Entry {
    key: (Address, bool),
    function: usize,
    record: usize,
    kind: Kind,
}

/// The records of some stack maps, indexed by program counter.
#[derive(Clone, Debug)]
pub struct CallSites {
    /// In address order.
    functions: Vec<Function>,
    index: Vec<Entry>,
}

/// The length of the call that starts a patchpoint: moves to a scratch register,
/// and a call through it (`X86MCInstLower.cpp` and `AArch64AsmPrinter.cpp`,
/// LLVM 19). LLVM has no patchpoints on arm, so that length is our own.
fn patchpoint_call_length(arch: Arch) -> u64 {
    match arch {
        Arch::X86_64 => 13,
        Arch::Aarch64 => 16,
        Arch::Arm => 12,
    }
}

impl CallSites {
    /// Indexes maps that are already at their loaded addresses.
    ///
    /// Of a COMDAT function that is listed more than once, the first listing
    /// counts, since linkers keep the first copy.
    pub fn new(arch: Arch, maps: Vec<StackMap>, kinds: &Kinds) -> Self {
        let mut seen = BTreeSet::new();
        let mut functions: Vec<_> = maps.into_iter().flat_map(|map| map.functions).collect();
        functions.retain(|function| seen.insert(function.address));
        functions.sort_by_key(|function| function.address);
        let mut index = Vec::new();
        for (function, Function { address, records, .. }) in functions.iter().enumerate() {
            for (record, Record { id, offset, .. }) in records.iter().enumerate() {
                let kind = kinds.of(*id);
                let mut add = |extra: u64, returned| {
                    let address = Address(address.0.wrapping_add(u64::from(*offset) + extra));
                    index.push(Entry { key: (address, returned), function, record, kind });
                };
                add(0, kind == Kind::Statepoint);
                if kind == Kind::Patchpoint {
                    add(patchpoint_call_length(arch), true);
                }
            }
        }
        index.sort_by_key(|entry| entry.key);
        Self { functions, index }
    }

    /// The records that describe a frame at `pc`: a statepoint or a
    /// patchpoint's call at a return address, and a stackmap or a patchpoint's
    /// start at an interrupted one.
    pub fn at(&self, pc: Pc) -> impl Iterator<Item = CallSite<'_>> {
        let key = (pc.address, pc.kind == PcKind::Returned);
        let first = self.index.partition_point(|entry| entry.key < key);
        self.index[first..].iter().take_while(move |entry| entry.key == key).map(|entry| {
            let function = &self.functions[entry.function];
            CallSite { function, record: &function.records[entry.record], kind: entry.kind }
        })
    }

    /// The function that holds `address`, if it has records and a known length.
    pub fn function_at(&self, address: Address) -> Option<&Function> {
        let function = self.functions
            [..self.functions.partition_point(|function| function.address <= address)]
            .last()?;
        (address.0 - function.address.0 < function.length?).then_some(function)
    }
}
