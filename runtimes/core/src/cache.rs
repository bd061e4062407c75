//! Remembers rules by program counter.

use alloc::boxed::Box;
use alloc::vec;
use core::hash::{BuildHasher, Hasher};

use foldhash::quality::FixedState;

use crate::analysis::{Analysis, Footprint};
use crate::resolve::resolve;
use crate::runtime::{Owned, Target};
use crate::{Abi, Address, Context, Error, Found, Memory, Pc, Rule, Workspace};

const SLOTS: usize = 4096;
const HASH: FixedState = FixedState::with_seed(0);

/// A rule and what is needed to run it.
#[derive(Clone, Debug)]
pub(crate) struct Resolved {
    pub rule: Rule,
    pub found: Found,
    pub runtime: usize,
    pub abi: &'static Abi,
}

impl Resolved {
    pub fn released(&self) -> u16 {
        if let Rule::Layout(layout) = &self.rule { layout.released } else { 0 }
    }
}

#[derive(Clone)]
struct Entry {
    pc: Pc,
    resolved: Resolved,
    identity: u64,
    /// The code bytes that the rule came from, and their hash.
    footprint: Footprint,
    digest: u64,
}

/// Rules found so far, and the working memory for finding more.
///
/// A hit is safe against code that was freed, replaced or patched at the same
/// address: it rechecks the runtime's identity for that code and, if the code
/// is [patchable](crate::Code::patchable), the bytes that the rule came from.
pub struct Cache {
    entries: Box<[Option<Entry>]>,
    workspace: Workspace,
    checked: bool,
}

impl Cache {
    /// An empty cache. It never allocates again.
    pub fn new() -> Self {
        Self { entries: vec![None; SLOTS].into(), workspace: Workspace::new(), checked: true }
    }

    /// A cache whose hits are not rechecked. The embedder must call
    /// [`Cache::clear`] whenever code or the list of runtimes changes.
    pub fn unchecked() -> Self {
        Self { checked: false, ..Self::new() }
    }

    /// Forgets every rule.
    pub fn clear(&mut self) {
        for entry in self.entries.iter_mut().filter(|entry| entry.is_some()) {
            *entry = None;
        }
    }

    /// The rule for `frame`, whose `callee` is at that pc and will remove that many bytes of
    /// arguments. A failure comes with the owner, if there is one.
    pub(crate) fn rule(
        &mut self,
        target: Target<'_>,
        frame: &Context,
        callee: Option<(Pc, u16)>,
    ) -> Result<Resolved, (Error, Option<usize>)> {
        let pc = frame.pc;
        let slot = &mut self.entries[HASH.hash_one(pc) as usize % SLOTS];
        let hit = slot.as_ref().filter(|entry| entry.pc == pc);
        if let Some(entry) = hit.filter(|_| !self.checked) {
            return Ok(entry.resolved.clone());
        }
        let owner = target.owner(pc).map_err(|error| (error, None))?;
        let identity = identity(&owner);
        if let Some(entry) = hit
            && entry.identity == identity
            && digest(target.memory, &entry.footprint) == Ok(entry.digest)
        {
            return Ok(entry.resolved.clone());
        }

        let mut analysis = Analysis::new(target, &owner, &mut self.workspace);
        (analysis.callee, analysis.released) =
            callee.map_or((None, 0), |(pc, released)| (Some(pc), released));
        let result = resolve(&mut analysis, target.memory, &owner, frame);
        let is_general = !analysis.depends_on_sample;
        // A rule drawn from part of the code may be wrong, and must not stay.
        let footprint = analysis.finish().map_err(|error| (error, Some(owner.index)))?;
        let (rule, found) = result.map_err(|error| (error, Some(owner.index)))?;
        let resolved = Resolved { rule, found, runtime: owner.index, abi: owner.code.abi };
        let footprint = if owner.code.patchable { footprint } else { Footprint::default() };
        if is_general && let Ok(digest) = digest(target.memory, &footprint) {
            *slot = Some(Entry { pc, resolved: resolved.clone(), identity, footprint, digest });
        }
        Ok(resolved)
    }
}

impl Default for Cache {
    fn default() -> Self {
        Self::new()
    }
}

fn identity(owner: &Owned<'_>) -> u64 {
    let code = &owner.code;
    HASH.hash_one((owner.index, code.cookie, &code.extent, code.entries, code.likely_entry))
}

/// More than this is slower to recheck than to analyse again.
const LARGEST_SPAN: u64 = 1 << 18;

fn digest(memory: &dyn Memory, footprint: &Footprint) -> Result<u64, Error> {
    let mut hasher = HASH.build_hasher();
    let mut buffer = [0; 256];
    for span in footprint.iter() {
        if span.end - span.start > LARGEST_SPAN {
            return Err(Error::Unreadable(Address(span.start)));
        }
        for start in span.clone().step_by(buffer.len()) {
            let length = (span.end - start).min(buffer.len() as u64);
            let chunk = &mut buffer[..length as usize];
            memory.read(Address(start), chunk)?;
            hasher.write(chunk);
        }
    }
    Ok(hasher.finish())
}
