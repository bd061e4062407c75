//! Exact unwind tables for unwinders that know none of the runtimes' own formats.
//!
//! An image does the same on every run. So it is run once ahead of the grading, and each
//! instruction gets the row that execution has borne out. While it is graded, the rows are
//! applied at each stop: an unwinder is asked only if they lead to the true stack.

mod ballot;
mod callers;
mod rehearsal;

use std::sync::Arc;

use framecheck_recording::{Arch, Frame, Process, SignalFrame, Stop};
use framecheck_synth::{Cfa, Described, Place, Row};
use framecheck_trace::Seen;

pub(crate) use self::rehearsal::rehearse;

/// What is known of a frame's registers.
type Known = [Option<u64>; 32];

/// The tables as they stand at one stop.
#[derive(Clone)]
pub(crate) struct Published {
    /// The process, with the file that holds them as its only module.
    pub process: Arc<Process>,
    /// A bit for each register that the rows refer to on the way to the outermost frame, or
    /// `None` if they do not lead to the true stack.
    pub registers: Option<u32>,
}

impl Published {
    /// Whether the rows lead to the true stack, by `all_registers` or else by those of a plain call.
    pub fn can_be_walked(&self, all_registers: bool) -> bool {
        let arch = self.process.arch;
        let plain = [arch.sp(), arch.fp()].into_iter().chain(arch.link()).fold(0, |mask, it| mask | 1 << it);
        self.registers.is_some_and(|read| all_registers || read & !plain == 0)
    }
}

/// The tables for as long as no code changes.
struct Edition {
    /// The index of its first stop.
    from: u64,
    process: Arc<Process>,
    /// In address order.
    functions: Vec<Described>,
}

/// The tables of one image.
pub(crate) struct Tables {
    editions: Vec<Edition>,
    stops: u64,
}

impl Tables {
    /// Takes the next stop of a run.
    pub fn publish(&mut self, seen: &Seen<'_>) -> Published {
        let edition = &self.editions[self.editions.partition_point(|it| it.from <= self.stops) - 1];
        self.stops += 1;
        Published { process: edition.process.clone(), registers: edition.walk(seen) }
    }
}

impl Edition {
    fn walk(&self, seen: &Seen<'_>) -> Option<u32> {
        let (arch, mut used) = (seen.stop.process.arch, 0);
        let (mut address, mut registers) = (seen.stop.registers.pc, seen.stop.registers.general.map(Some));
        let entry = Row::at_entry(arch);
        let row_at = |address| {
            let function =
                self.functions.get(self.functions.partition_point(|it| it.range.end <= address))?;
            let rows = &function.rows[..function.rows.partition_point(|(from, _)| *from <= address)];
            function.range.contains(&address).then(|| rows.last().map_or(&entry, |(_, row)| row))
        };
        let mut interruptions = seen.stack.interruptions();
        for caller in seen.stack.callers() {
            if interruptions.next()? {
                let start = registers[arch.sp()]?;
                for (number, offset) in SignalFrame::of(arch).registers() {
                    registers[number] = seen.stop.memory.word(arch, start + offset);
                }
                address = caller.pc;
                continue;
            }
            let row = row_at(address)?;
            let found;
            (found, registers) = apply(row, &seen.stop, &registers)?;
            (found == caller).then_some(())?;
            used |= ballot::bases(row).fold(0, |mask, register| mask | 1 << register);
            address = caller.pc - 1;
        }
        (row_at(address)?.return_address == Place::Lost).then_some(used)
    }
}

/// The caller by `row`, and its registers.
fn apply(row: &Row, stop: &Stop<'_>, registers: &Known) -> Option<(Frame, Known)> {
    let arch = stop.process.arch;
    let sum = |base: u8, offset: i32| registers[usize::from(base)]?.checked_add_signed(offset.into());
    let sp = match row.cfa {
        Cfa::Sum(base, offset) => sum(base, offset)?,
        Cfa::Stored(base, offset) => stop.memory.word(arch, sum(base, offset)?)?,
    };
    let value = |place, own: Option<u64>| match place {
        Place::Same => own,
        Place::Slot(offset) => stop.memory.word(arch, sp.checked_add_signed(offset.into())?),
        Place::Cfa => Some(sp),
        Place::Stored(base, offset) => stop.memory.word(arch, sum(base, offset)?),
        Place::Register(other) => registers[usize::from(other)],
        Place::Lost => None,
    };
    let mut older = *registers;
    for (&register, &place) in &row.saved {
        older[usize::from(register)] = value(place, None);
    }
    older[arch.sp()] = Some(sp);
    let return_address = value(row.return_address, arch.link().and_then(|link| older[link].take()))?;
    // Authentication bits that the row does not announce would mislead.
    let pc = arch.strip(return_address);
    (row.is_signed || pc == return_address & !u64::from(arch == Arch::Arm))
        .then_some((Frame { pc, sp }, older))
}
