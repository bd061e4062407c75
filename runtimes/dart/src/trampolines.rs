//! The code through which C calls back into Dart.
//!
//! Dart 3 has one stub that fills a page with trampolines. The VM copies its pages to
//! fresh memory, which no table lists. A copy is recognised by its bytes, and keeps the
//! stub's offset in its page.

use framecheck_core::{Abi, Address, Code, Convention, Error, Memory, Pc, Rule, Runtime};

use crate::adapter::code;
use crate::{Dart, Entry, conventions};

/// The smallest size of a page.
const PAGE: u64 = 4096;
/// This many bytes are compared at each end.
const SAMPLE: usize = 32;

/// The copies of a stub that the VM makes for callbacks from C.
///
/// It compares bytes to find them, so it should be the last runtime that a walk asks.
#[derive(Clone)]
pub struct Trampolines(pub(crate) Dart);

impl Trampolines {
    /// The copy that holds the byte at `address`, and its convention. C calls it.
    fn copy_at(&self, memory: &dyn Memory, address: Address) -> Option<(Entry, &'static Abi)> {
        self.0.snapshots.iter().find_map(|snapshot| {
            let mut stubs = snapshot.tables().first()?.entries().iter();
            Some((stubs.find_map(|stub| copy_of(stub, memory, address))?, snapshot.arch.abi()))
        })
    }
}

fn copy_of(stub: &Entry, memory: &dyn Memory, address: Address) -> Option<Entry> {
    let length = Some(stub.code.end.0 - stub.code.start.0).filter(|length| *length > PAGE / 2)?;
    let sample = |start: u64| {
        let mut ends = [[0; SAMPLE]; 2];
        memory.read(Address(start), &mut ends[0]).ok()?;
        memory.read(Address(start.checked_add(length)? - SAMPLE as u64), &mut ends[1]).ok()?;
        Some(ends)
    };
    let original = sample(stub.code.start.0)?;
    let offsets = (address.0.wrapping_sub(stub.code.start.0) % PAGE..length).step_by(PAGE as usize);
    let start = offsets
        .filter_map(|offset| address.0.checked_sub(offset))
        .find(|at| sample(*at) == Some(original))?;
    Some(Entry { code: Address(start)..Address(start + length), first_safepoint: None })
}

impl Runtime for Trampolines {
    fn code_at(&self, memory: &dyn Memory, pc: Pc) -> Result<Option<Code>, Error> {
        Ok(self.copy_at(memory, pc.inside()).map(|(copy, abi)| code(abi, &copy)))
    }

    fn landmark(&self, _memory: &dyn Memory, _pc: Pc) -> Result<Option<Rule>, Error> {
        Ok(None)
    }

    fn convention(&self, memory: &dyn Memory, pc: Pc) -> Result<Option<Convention>, Error> {
        Ok(self.copy_at(memory, pc.inside()).map(|(copy, abi)| conventions::convention(abi, &copy)))
    }
}
