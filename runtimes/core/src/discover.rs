//! Finds functions in stripped code, by following calls from known ones.

use alloc::vec;
use alloc::vec::Vec;
use core::ops::Range;

use crate::lift::{Flow, Op, Place, lift};
use crate::{Address, Arch, Pc, Region};

/// One mark for each byte of the code.
struct Marks {
    start: Address,
    marks: Vec<bool>,
}

impl Marks {
    /// Marks `address`, and returns whether it is in the code and was unmarked.
    fn mark(&mut self, address: Address) -> bool {
        let index = usize::try_from(address.0.wrapping_sub(self.start.0)).ok();
        index.and_then(|index| self.marks.get_mut(index)).is_some_and(|mark| !core::mem::replace(mark, true))
    }
}

/// The targets of the direct calls that can be reached from `known`, in address
/// order. It allocates, so it is for attaching.
///
/// Decoding runs on after each call, and one that never returns may be followed
/// by data. So a target is only [likely](crate::Code::likely_entry) to be an
/// entry.
pub fn discover_entries(arch: Arch, code: Region<'_>, known: impl Iterator<Item = Pc>) -> Vec<Pc> {
    let extent: Range<Address> = code.start..Address(code.start.0.saturating_add(code.bytes.len() as u64));
    let mut seen = Marks { start: code.start, marks: vec![false; code.bytes.len()] };
    let (mut calls, mut literals) = (Vec::new(), Vec::new());
    let mut pending: Vec<_> = known.map(|pc| Place { address: pc.address, mode: pc.mode }).collect();
    while let Some(at) = pending.pop() {
        let Some(Ok(instruction)) = seen.mark(at.address).then(|| lift(arch, &code, at, &extent)) else {
            continue;
        };
        for op in &instruction.ops {
            if let Op::Literal { address, .. } = *op {
                literals.push(address.0 / 4);
                seen.mark(address);
            }
        }
        calls.extend(instruction.callee.map(|callee| (at.address, callee)));
        pending.extend(instruction.callee);
        match instruction.flow {
            Flow::Jump(target) | Flow::Branch { target, .. } => pending.push(target),
            _ => {}
        }
        if instruction.condition.is_some()
            || matches!(instruction.flow, Flow::Next | Flow::Call | Flow::Branch { .. })
        {
            pending.push(instruction.next);
        }
    }
    literals.sort_unstable();
    let real = calls.into_iter().filter(|(at, callee)| {
        literals.binary_search(&(at.0 / 4)).is_err() && extent.contains(&callee.address)
    });
    let mut entries: Vec<_> =
        real.map(|(_, callee)| Pc { mode: callee.mode, ..Pc::interrupted(callee.address) }).collect();
    entries.sort_unstable_by_key(|entry| entry.address);
    entries.dedup_by_key(|entry| entry.address);
    entries
}
