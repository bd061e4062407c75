//! Finds the row that was true most often at one address.
//!
//! Each visit votes for every rule that gives the right value. Of those that were always right,
//! the one that a compiler would have written wins.

use std::cmp::Reverse;
use std::hash::Hash;

use foldhash::HashMap;
use framecheck_recording::{Arch, Frame, Stop};
use framecheck_synth::{Cfa, Place, Row};

use super::Known;

/// Saved registers are looked for within this many words of each end of a frame, and of its
/// frame pointer.
const REACH: u64 = 48;
/// A register that is further than this from the caller's stack pointer points elsewhere.
const LARGEST_FRAME: u64 = 1 << 27;
/// Stands for the return address among the registers.
const RETURN_ADDRESS: u8 = u8::MAX;
/// Thumb's frame pointer.
const R7: u8 = 7;
/// The stack pointer of code that has parked the machine's.
pub(super) const X15: u8 = 15;

/// One frame, as it is at some stop.
pub(super) struct Visit<'a> {
    pub stop: &'a Stop<'a>,
    /// The lower end of its stack.
    pub sp: u64,
    pub registers: &'a Known,
    /// A bit for each register that it has set itself. Another may hold the right value only by chance.
    pub written: u32,
    /// A bit for each register that may lead to the caller's stack pointer.
    pub bases: u32,
    /// Its caller, and the registers with which that called.
    pub caller: Option<(Frame, &'a Known)>,
}

#[derive(Clone, Default)]
pub(super) struct Ballot {
    visits: u32,
    cfa: HashMap<Cfa, u32>,
    places: HashMap<(u8, Place), u32>,
    /// The visits at which each register pointed to the caller's value of itself.
    chained: HashMap<u8, u32>,
    /// The places at which the return address had authentication bits.
    signed: HashMap<Place, u32>,
    /// A bit for each register that the frame had set itself at some visit.
    written: u32,
    /// At some visit the stack pointer was parked.
    is_parked: bool,
    /// At some visit the caller's frame pointer was zero, so that a frame record linked to nothing.
    ends_chain: bool,
}

/// The registers that may chain frames.
pub(super) fn frame_pointers(arch: Arch) -> impl Iterator<Item = u8> + Clone {
    [arch.fp() as u8].into_iter().chain((arch == Arch::Arm).then_some(R7))
}

/// The registers that `row` reads.
pub(super) fn bases(row: &Row) -> impl Iterator<Item = u8> {
    let (Cfa::Sum(base, _) | Cfa::Stored(base, _)) = row.cfa;
    let places = row.saved.values().chain([&row.return_address]).filter_map(|place| match place {
        Place::Stored(base, _) | Place::Register(base) => Some(*base),
        _ => None,
    });
    places.chain([base])
}

fn offset(address: u64, base: u64) -> Option<i32> {
    let is_near = address.abs_diff(base) < LARGEST_FRAME && address.abs_diff(base).is_multiple_of(4);
    is_near.then(|| address.wrapping_sub(base) as i32)
}

fn add<K: Hash + Eq + Copy>(votes: &mut HashMap<K, u32>, others: impl IntoIterator<Item = (K, u32)>) {
    others.into_iter().for_each(|(key, count)| *votes.entry(key).or_default() += count);
}

impl Visit<'_> {
    /// The frame's words that may hold something of its caller's, with their addresses.
    fn slots(&self, cfa: u64, older: &Known) -> Vec<(u64, u64)> {
        let arch = self.stop.process.arch;
        let word = arch.word() as u64;
        // A frame that has moved to a higher stack has left its words on its caller's.
        let lowest = if self.sp > cfa + REACH * word { 0 } else { self.sp };
        let near = |(centre, end): (u64, u64)| {
            let start = (centre - centre % word).saturating_sub(REACH * word).max(lowest);
            (start..centre.saturating_add(REACH * word).min(end)).step_by(word as usize)
        };
        // An interpreter may build its frame record in space that its caller has reserved.
        let pointers = frame_pointers(arch).map(usize::from).filter(|fp| self.registers[*fp] != older[*fp]);
        let own = pointers.filter_map(|fp| self.registers[fp]).filter(|at| offset(*at, cfa).is_some());
        let centres = own.map(|at| (at, cfa.max(at + 2 * word))).chain([(self.sp, cfa), (cfa, cfa)]);
        let mut addresses = Vec::from_iter(centres.flat_map(near));
        addresses.sort_unstable();
        addresses.dedup();
        addresses.into_iter().filter_map(|at| Some((at, self.stop.memory.word(arch, at)?))).collect()
    }

    fn known(&self) -> impl Iterator<Item = (u8, u64)> {
        let registers = self.registers[..self.stop.process.arch.registers()].iter().zip(0..);
        registers.filter_map(|(value, register)| Some((register, (*value)?)))
    }

    /// `address` as an offset from each register that rows usually start from.
    fn relative(&self, address: u64) -> impl Iterator<Item = (u8, i32)> {
        let arch = self.stop.process.arch;
        let bases = frame_pointers(arch).chain([arch.sp() as u8]);
        bases.filter_map(move |base| Some((base, offset(address, self.registers[usize::from(base)]?)?)))
    }

    /// Each place whose value is `wanted`, with that value. `own` is the register that it came in.
    fn places(
        &self,
        (cfa, slots): (u64, &[(u64, u64)]),
        own: Option<u8>,
        wanted: impl Fn(u64) -> bool + Copy,
    ) -> impl Iterator<Item = (Place, u64)> {
        let held = self.known().filter(move |(_, value)| wanted(*value)).map(move |(register, value)| {
            (if Some(register) == own { Place::Same } else { Place::Register(register) }, value)
        });
        let stored = slots.iter().filter(move |(_, value)| wanted(*value)).flat_map(move |&(at, value)| {
            let relative = self.relative(at).map(|(base, offset)| Place::Stored(base, offset));
            offset(at, cfa).map(Place::Slot).into_iter().chain(relative).map(move |place| (place, value))
        });
        let held =
            held.filter(|(place, _)| !matches!(place, Place::Register(it) if self.written >> it & 1 == 0));
        held.chain(stored).chain(wanted(cfa).then_some((Place::Cfa, cfa)))
    }
}

impl Ballot {
    pub fn cast(&mut self, visit: &Visit<'_>) {
        self.visits += 1;
        self.written |= visit.written;
        self.is_parked |= visit.registers[visit.stop.process.arch.sp()].is_none();
        let arch = visit.stop.process.arch;
        let Some((caller, older)) = visit.caller else {
            return add(&mut self.places, [((RETURN_ADDRESS, Place::Lost), 1)]);
        };
        self.ends_chain |= older[arch.fp()] == Some(0);
        let slots = visit.slots(caller.sp, older);
        let sums = visit
            .known()
            .filter(|(base, _)| visit.bases >> base & 1 == 1)
            .filter_map(|(base, value)| Some(Cfa::Sum(base, offset(caller.sp, value)?)));
        let stored =
            slots.iter().filter(|(_, value)| *value == caller.sp).flat_map(|(at, _)| visit.relative(*at));
        add(
            &mut self.cfa,
            sums.chain(stored.map(|(base, offset)| Cfa::Stored(base, offset))).map(|it| (it, 1)),
        );

        let (frame, link) = ((caller.sp, &slots[..]), arch.link().map(|link| link as u8));
        for (place, value) in visit.places(frame, link, |value| arch.strip(value) == caller.pc) {
            add(&mut self.places, [((RETURN_ADDRESS, place), 1)]);
            add(&mut self.signed, (value & !1 != caller.pc & !1).then_some((place, 1)));
        }
        for (register, wanted) in
            (0..arch.registers() as u8).filter_map(|it| Some((it, older[usize::from(it)]?)))
        {
            let places = visit.places(frame, Some(register), |value| value == wanted);
            add(&mut self.places, places.map(|(place, _)| ((register, place), 1)));
            let is_chained =
                visit.registers[usize::from(register)].is_some_and(|at| slots.contains(&(at, wanted)));
            add(&mut self.chained, is_chained.then_some((register, 1)));
        }
    }

    pub fn merge(&mut self, other: &Self) {
        self.visits += other.visits;
        self.written |= other.written;
        self.is_parked |= other.is_parked;
        self.ends_chain |= other.ends_chain;
        add(&mut self.cfa, other.cfa.clone());
        add(&mut self.places, other.places.clone());
        add(&mut self.chained, other.chained.clone());
        add(&mut self.signed, other.signed.clone());
    }

    /// Whether one row gives the caller at every visit.
    pub fn is_unanimous(&self) -> bool {
        let mut places = self.places.iter().filter(|((register, _), _)| *register == RETURN_ADDRESS);
        places.any(|((_, place), votes)| {
            *votes == self.visits && (*place == Place::Lost || self.cfa.values().any(|it| *it == self.visits))
        })
    }

    /// The winner, with a place for each of `registers`, unless no visit could find the caller.
    /// `function` has the votes of all the addresses of the same function, and breaks ties.
    pub fn elect(&self, arch: Arch, registers: impl Iterator<Item = u8>, function: &Self) -> Option<Row> {
        let cfa = self.elect_cfa(arch, function);
        // Where a frame record would have the frame pointer, and the return address.
        let record = [0, arch.word() as i32].map(|above| match cfa {
            Cfa::Sum(base, offset) => is_fp(arch, base).then_some(Place::Slot(above - offset)),
            Cfa::Stored(base, _) => is_fp(arch, base).then_some(Place::Stored(base, above)),
        });
        let place = |wanted: u8| {
            let rank = |(key @ (_, place), votes): &(&(u8, Place), &u32)| {
                let form = match place {
                    _ if record.contains(&Some(*place)) => 3,
                    // A second stack pointer.
                    Place::Cfa if !is_fp(arch, wanted) => 3,
                    Place::Same | Place::Slot(_) => 2,
                    Place::Cfa => 0,
                    _ => 1,
                };
                // A copy without authentication bits is not the one that will be used.
                let is_signed = wanted == RETURN_ADDRESS && self.signed.contains_key(place);
                (**votes, is_signed, form, function.places.get(key).copied(), *place)
            };
            let votes = self.places.iter().filter(|((register, _), _)| *register == wanted);
            votes.max_by_key(rank).map(|((_, place), _)| *place)
        };
        let return_address = place(RETURN_ADDRESS)?;
        let saved = registers
            .filter(|_| return_address != Place::Lost)
            .map(|it| (it, place(it).unwrap_or(Place::Lost)));
        Some(Row {
            cfa,
            return_address,
            is_signed: self.signed.contains_key(&return_address),
            saved: saved.filter(|(_, place)| *place != Place::Same).collect(),
        })
    }

    fn elect_cfa(&self, arch: Arch, function: &Self) -> Cfa {
        let rank = |(cfa, votes): &(&Cfa, &u32)| {
            let (Cfa::Sum(base, _) | Cfa::Stored(base, _)) = **cfa;
            let is_chained = is_fp(arch, base) && self.chained.get(&base) == Some(&self.visits);
            let form = match **cfa {
                Cfa::Sum(_, 0..) if is_chained && !self.ends_chain => 7,
                Cfa::Sum(_, 0..) if usize::from(base) == arch.sp() => 6,
                Cfa::Sum(_, 0..) if is_chained => 5,
                Cfa::Sum(X15, 0..) if self.is_parked => 4,
                Cfa::Stored(..) if is_chained => 3,
                Cfa::Sum(_, 0..) => 2,
                Cfa::Stored(..) => 1,
                Cfa::Sum(..) => 0,
            };
            let usual = function.cfa.get(cfa).copied();
            (**votes, form, is_fp(arch, base), self.written >> base & 1, usual, Reverse(**cfa))
        };
        self.cfa.iter().max_by_key(rank).map_or(Cfa::Sum(arch.sp() as u8, 0), |(cfa, _)| *cfa)
    }
}

fn is_fp(arch: Arch, register: u8) -> bool {
    frame_pointers(arch).any(|fp| fp == register)
}
