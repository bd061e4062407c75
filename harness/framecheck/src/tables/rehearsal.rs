//! Runs an image once, and writes down how each of its frames could be left.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use framecheck_recording::Process;
use framecheck_synth::{Built, Described, Note, Placement, Row, companion};
use framecheck_trace::Seen;

use super::ballot::{Ballot, bases};
use super::callers::Callers;
use super::{Edition, Tables};
use crate::Error;
use crate::names::{Names, home_among};
use crate::synthetic::{Job, step};

/// The code that was in place from some stop on.
struct Period {
    from: u64,
    placed: Vec<Placement>,
    code: Vec<u8>,
}

struct Rehearsal<'a> {
    built: &'a Built,
    names: Names,
    stops: u64,
    process: Option<Arc<Process>>,
    periods: Vec<Period>,
    /// The program's, and then those of each signal handler that is running.
    callers: Vec<Callers>,
    /// By the home of the pc, and by that of the byte ahead of a return address.
    interrupted: BTreeMap<u64, Ballot>,
    returned: BTreeMap<u64, Ballot>,
}

/// The tables for `built`, which was made for `job`.
pub(crate) fn rehearse(job: &Job<'_>, built: &Built) -> Result<Tables, Error> {
    let (names, stops, process, periods, callers, interrupted, returned) = Default::default();
    let mut rehearsal = Rehearsal { built, names, stops, process, periods, callers, interrupted, returned };
    step(job, built, &mut |seen, _, placed| rehearsal.observe(&seen, placed))?;
    let rows = rehearsal.elect();
    let editions = rehearsal.periods.iter().map(|period| rehearsal.edition(period, &rows));
    Ok(Tables { editions: editions.collect::<Result<_, _>>()?, stops: 0 })
}

impl Rehearsal<'_> {
    fn observe(&mut self, seen: &Seen<'_>, placed: &[Placement]) -> Result<(), Error> {
        let (stop, witness) = (&seen.stop, &self.built.witness);
        if self.process.replace(stop.process.clone()).is_none() {
            self.names.learn(stop);
            self.names.learn_from(witness);
            self.names.placed = placed.into();
            witness.notes.iter().for_each(|note| self.names.note(stop, note.address));
        }
        if self.periods.last().is_none_or(|period| period.placed != placed) {
            let mut code = self.built.image.code.clone();
            let is_read = code.bytes.is_empty() || stop.memory.read(code.address, &mut code.bytes).is_some();
            is_read.then_some(()).ok_or_else(|| Error::Harness("the generated code is unreadable".into()))?;
            self.periods.push(Period { from: self.stops, placed: placed.into(), code: code.bytes });
        }
        self.stops += 1;

        let signals = seen.stack.interruptions().filter(|it| *it).count();
        self.callers.resize_with(signals + 1, Callers::default);
        let callers = &mut self.callers[signals];
        // A handler's oldest caller is the restorer.
        for depth in callers.follow(seen).filter(|depth| signals == 0 || *depth > 0) {
            let (pc, visit) = callers.suspended(stop, depth);
            self.returned.entry(home_among(placed, pc - 1)).or_default().cast(&visit);
        }
        let visit = callers.running(stop);
        self.interrupted.entry(home_among(placed, stop.registers.pc)).or_default().cast(&visit);
        Ok(())
    }

    /// The rows, by their homes. A call has one row for both its uses, if it can.
    fn elect(&self) -> BTreeMap<u64, Row> {
        let (witness, arch) = (&self.built.witness, self.built.image.process.arch);
        let (mut ballots, mut older) = (self.interrupted.clone(), Vec::new());
        for (&home, returned) in &self.returned {
            let start = witness.index_of(home).map_or(home, |index| witness.notes[index].address);
            let mut both = returned.clone();
            ballots.get(&start).into_iter().for_each(|interrupted| both.merge(interrupted));
            let is_joint = start == home || both.is_unanimous();
            let (home, ballot) = if is_joint { (start, both) } else { (home, returned.clone()) };
            ballots.insert(home, ballot);
            older.push(home);
        }
        let start = |home: u64| self.names.function(home).map(|(_, start)| start);
        let mut functions = BTreeMap::<_, Ballot>::new();
        ballots.iter().for_each(|(home, ballot)| functions.entry(start(*home)).or_default().merge(ballot));
        let elect = |home: &u64, registers: &BTreeSet<u8>| {
            ballots[home].elect(arch, registers.iter().copied(), &functions[&start(*home)])
        };
        // Each row has to restore whatever a caller's row may read.
        let mut registers = BTreeSet::from([arch.fp() as u8]);
        loop {
            let read = older
                .iter()
                .filter_map(|home| elect(home, &registers))
                .flat_map(|row| Vec::from_iter(bases(&row)));
            let read = BTreeSet::from_iter(read.filter(|it| usize::from(*it) != arch.sp()));
            if read.is_subset(&registers) {
                return ballots.keys().filter_map(|home| Some((*home, elect(home, &registers)?))).collect();
            }
            registers.extend(read);
        }
    }

    /// The notes that are in place during `period`, each with its address, in that order.
    fn in_place(&self, period: &Period) -> Vec<(u64, &Note)> {
        let witness = &self.built.witness;
        let address = |note: &Note| {
            if witness.placements.iter().all(|it| !it.home.contains(&note.address)) {
                return Some(note.address);
            }
            let mut addresses = period.placed.iter().filter_map(|it| it.address_of(note.address));
            addresses.find(|address| home_among(&period.placed, *address) == note.address)
        };
        let mut notes = Vec::from_iter(witness.notes.iter().filter_map(|note| Some((address(note)?, note))));
        notes.sort_by_key(|(address, _)| *address);
        notes
    }

    fn edition(&self, period: &Period, rows: &BTreeMap<u64, Row>) -> Result<Edition, Error> {
        let mut functions: Vec<(Option<u64>, Described)> = Vec::new();
        for (address, note) in self.in_place(period) {
            let end = address + u64::from(note.length);
            let own = rows.range(note.address..note.address + u64::from(note.length));
            let own = Vec::from_iter(own.map(|(home, row)| (address + (home - note.address), row.clone())));
            if note.role.is_dead() && own.is_empty() {
                continue;
            }
            let (name, home) = self.names.function(note.address).unzip();
            // A patch belongs to the code around it.
            if let [.., (outer, _), (last, _)] = &functions[..]
                && (home.is_some() && *outer == home && *last != home)
                && let Some((_, patch)) = functions.pop()
            {
                functions.last_mut().into_iter().for_each(|(_, outer)| outer.rows.extend(patch.rows.clone()));
            }
            let (_, function) = match functions.last_mut() {
                Some(last) if last.0 == home => last,
                _ => {
                    let name = name.unwrap_or_else(|| "(unnamed)".into());
                    let is_restorer =
                        self.built.image.signals.iter().any(|signal| signal.restorer == address);
                    functions.push_mut((
                        home,
                        Described { name, range: address..end, thumb: note.thumb, rows: vec![], is_restorer },
                    ))
                }
            };
            function.range.end = end;
            function.rows.extend(own);
        }
        let functions = Vec::from_iter(functions.into_iter().map(|(_, function)| function));
        let module = companion(&self.built.image, &period.code, &functions)
            .map_err(|error| Error::Harness(format!("cannot write the unwind tables: {error}")))?;
        let process = self.process.as_deref().unwrap_or(&self.built.image.process);
        Ok(Edition {
            from: period.from,
            process: Arc::new(Process { modules: vec![module], ..process.clone() }),
            functions,
        })
    }
}
