//! Finds functions in stripped code, by following calls from known ones.

use alloc::vec;
use alloc::vec::Vec;
use core::ops::Range;

use crate::lift::{Flow, Op, Place, lift};
use crate::{Address, Arch, Memory, Mode, Pc, Region, Registers};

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

/// The Thumb function at `pointer`, if that is what it points to: one of its first
/// instructions saves the link register.
fn function_at(arch: Arch, code: &Region<'_>, extent: &Range<Address>, pointer: u32) -> Option<Place> {
    const PROLOGUE: usize = 4;
    let (abi, entry) = (arch.abi(), Place { address: Address((pointer & !1).into()), mode: Mode::arm(true) });
    let next = |at: Place| lift(arch, code, at, extent).ok().filter(|it| it.flow == Flow::Next);
    let mut first = core::iter::successors(next(entry), |instruction| next(instruction.next)).take(PROLOGUE);
    (pointer & 1 == 1 && first.any(|it| abi.link.is_some_and(|link| it.pushes(link, abi.sp))))
        .then_some(entry)
}

/// The functions that code reachable from `known` calls directly or takes the address
/// of, in address order. It allocates, so it is for attaching.
///
/// Decoding runs on after each call, and one that never returns may be followed
/// by data. So a target is only [likely](crate::Code::likely_entry) to be an
/// entry.
pub fn discover_entries(arch: Arch, code: Region<'_>, known: impl Iterator<Item = Pc>) -> Vec<Pc> {
    let extent: Range<Address> = code.start..Address(code.start.0.saturating_add(code.bytes.len() as u64));
    let mut seen = Marks { start: code.start, marks: vec![false; code.bytes.len()] };
    let (mut calls, mut literals) = (Vec::new(), Vec::new());
    let mut latest_literal = Registers::default();
    let mut pending: Vec<_> = known.map(|pc| Place { address: pc.address, mode: pc.mode }).collect();
    while let Some(at) = pending.pop() {
        let Some(Ok(instruction)) = seen.mark(at.address).then(|| lift(arch, &code, at, &extent)) else {
            continue;
        };
        for op in &instruction.ops {
            if let Op::Literal { to, address } = *op {
                latest_literal.set(to, code.unsigned(address, 4).unwrap_or(0));
                literals.push(address.0 / 4);
                seen.mark(address);
            }
        }
        let pointer = instruction
            .adds_pc
            .and_then(|(reg, pc)| Some(pc.wrapping_add(latest_literal.get(reg).ok()? as u32)));
        let callee = instruction.callee.or_else(|| function_at(arch, &code, &extent, pointer?));
        calls.extend(callee.map(|callee| (at.address, callee)));
        pending.extend(callee);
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
