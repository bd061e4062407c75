//! The logical stack of a program that publishes it, as `cases/real/pypy/publish.py` makes one do.
//!
//! At the first stop, the first argument points to a mailbox of 64-bit words:
//!
//! | Words | Hold |
//! |---|---|
//! | 0, 1 | the bytes `framecheck path\0` |
//! | 2 | the latest mark |
//! | 3, 4 | the length and address of a table of the functions' ids, by their numbers; it is 1 higher if a call may end with no mark |
//! | 5, 6 | the same for the start and end of each compiled body, without its slow paths and stubs |
//!
//! A mark has the function's depth in bits 48 and up, its number from bit 24, a site from bit 2
//! that makes each mark differ from the last, and a [kind](ENTERED) below that. A mark for a
//! [switch of greenlets](SWITCH) has a ticket in the place of the number.

use std::cell::OnceCell;
use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::rc::Rc;

use framecheck_recording::{Activation, Arch, CallPath, Frame, Stop};

use super::{Truth, first_argument};
use crate::Error;

const MAGIC: &[u8; 16] = b"framecheck path\0";
const MARK: u64 = 2;
const FUNCTIONS: u64 = 3;
const BODIES: u64 = 5;
/// No table has more items than this.
const LONGEST_TABLE: u64 = 1 << 20;

/// The function has just begun, or been resumed.
const ENTERED: u64 = 1;
/// It is about to end or be suspended, and the depth is its caller's. Any other kind says
/// only that it is running.
const LEAVING: u64 = 2;
/// The greenlet is about to switch away, or with [`RESUMED`] has come back. Both marks have one ticket.
const SWITCH: u64 = 3;
const RESUMED: u64 = 4;

/// A machine frame of generated code.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Host {
    /// Among such frames, from 0 for the oldest.
    index: usize,
    /// Tells it from others that have had that place.
    serial: usize,
}

struct Running {
    function: u64,
    /// The interpreter began it, and lists it whatever runs it later.
    is_listed: bool,
    /// Where it last made a mark, unless the interpreter did.
    host: Option<Host>,
    /// Its caller was in the same host.
    is_inlined: bool,
    /// How many frames of generated code there were at that mark.
    hosts: usize,
}

pub(super) struct Published {
    mailbox: u64,
    mark: u64,
    ids: Vec<u64>,
    visible: Rc<HashSet<u64>>,
    unannounced: Rc<HashSet<u64>>,
    bodies: Vec<Range<u64>>,
    /// Oldest first.
    running: Vec<Running>,
    /// The serial numbers of the frames of generated code, oldest first.
    serials: Vec<usize>,
    next_serial: usize,
    leaving: Option<u64>,
    entering: Rc<OnceCell<Option<u64>>>,
    /// The `running` and `serials` of each greenlet that has switched away, by its ticket.
    suspended: HashMap<u64, (Vec<Running>, Vec<usize>)>,
    has_switched: bool,
    /// This greenlet was suspended before the trace, so its marks have no known callers.
    is_lost: bool,
}

fn word(stop: &Stop<'_>, base: u64, index: u64) -> Option<u64> {
    stop.memory.word(Arch::X86_64, base.checked_add(8 * index)?)
}

impl Published {
    /// Finds the mailbox, if the function that starts at `stop` has been given one.
    pub fn find(stop: &Stop<'_>) -> Option<Self> {
        let mailbox = first_argument(stop);
        let mut magic = [0; MAGIC.len()];
        stop.memory.read(mailbox, &mut magic).filter(|()| magic == *MAGIC)?;
        let (count, table) = (word(stop, mailbox, FUNCTIONS)?, word(stop, mailbox, FUNCTIONS + 1)?);
        let ids: Vec<_> =
            (0..count.min(LONGEST_TABLE)).map(|index| word(stop, table, index)).collect::<Option<_>>()?;
        let unannounced = Rc::new(ids.iter().filter(|id| *id & 1 == 1).map(|id| id - 1).collect());
        let ids: Vec<_> = ids.iter().map(|id| id & !1).collect();
        let (bodies, running, serials, entering) = Default::default();
        let (mark, visible) = (word(stop, mailbox, MARK)?, Rc::new(ids.iter().copied().collect()));
        Some(Self {
            mailbox,
            mark,
            ids,
            visible,
            unannounced,
            bodies,
            running,
            serials,
            next_serial: 0,
            leaving: None,
            entering,
            suspended: HashMap::new(),
            has_switched: false,
            is_lost: false,
        })
    }

    /// Between one greenlet's last mark and the next one's first, nothing says whose frames PyPy lists.
    fn is_known(&self) -> bool {
        !(self.has_switched && self.running.is_empty())
    }

    /// The path at `stop`. `generated` are its machine frames that are in generated code,
    /// newest first, and `is_in_one` says that the stop's own is among them.
    fn observe(&mut self, stop: &Stop<'_>, generated: &[Frame], is_in_one: bool) -> Option<CallPath> {
        let mark = word(stop, self.mailbox, MARK)?;
        let is_new = std::mem::replace(&mut self.mark, mark) != mark;
        if is_new && mark & 3 == SWITCH {
            self.take_switch();
        }
        self.serials.truncate(generated.len());
        while self.serials.len() < generated.len() {
            self.serials.push(self.next_serial);
            self.next_serial += 1;
        }
        self.read_bodies(stop)?;
        if is_new && mark & 3 != SWITCH && !self.is_lost {
            self.take_mark(is_in_one)?;
        }
        let is_carried = |host: Host| {
            let newer = generated.len() - 1 - host.index;
            let pc = generated[newer].pc - u64::from(newer > 0 || !is_in_one);
            // Only the x86_64 backend records what is inlined.
            stop.process.arch == Arch::X86_64 && self.bodies.iter().any(|body| body.contains(&pc))
        };
        let activations = self.running.iter().enumerate().rev().map(|(depth, it)| {
            let is_required =
                it.is_listed || it.host.is_some_and(|host| self.is_alive(host) && is_carried(host));
            // After a guard has failed, the interpreter lists again what was inlined, but not the root.
            // And the newest of a frame may have gone on as the root of the next, with no mark there yet.
            let may_have_moved = |host: &Host| {
                host.index + 1 < generated.len()
                    && self.running.get(depth + 1).is_none_or(|callee| callee.host != it.host)
            };
            let group = it
                .host
                .filter(|host| it.is_inlined && !may_have_moved(host))
                .map_or(2 * depth, |host| 2 * host.serial + 1);
            Activation { function: it.function, uncarried: (!is_required).then_some(group) }
        });
        Some(CallPath {
            activations: activations.collect(),
            leaving: self.leaving,
            entering: Some(self.entering.clone()),
            visible: Some(self.visible.clone()),
            unannounced: self.unannounced.clone(),
        })
    }

    fn is_alive(&self, host: Host) -> bool {
        self.serials.get(host.index) == Some(&host.serial)
    }

    fn read_bodies(&mut self, stop: &Stop<'_>) -> Option<()> {
        let (count, table) = (word(stop, self.mailbox, BODIES)?, word(stop, self.mailbox, BODIES + 1)?);
        for index in self.bodies.len() as u64..count.min(LONGEST_TABLE) {
            self.bodies.push(word(stop, table, 2 * index)?..word(stop, table, 2 * index + 1)?);
        }
        Some(())
    }

    fn take_switch(&mut self) {
        let _ = std::mem::take(&mut self.entering).set(None);
        let ticket = self.mark >> 24 & 0xff_ffff;
        let own = (std::mem::take(&mut self.running), std::mem::take(&mut self.serials));
        let was_lost = std::mem::take(&mut self.is_lost);
        (self.leaving, self.has_switched) = (None, true);
        if self.mark & RESUMED == 0 {
            self.suspended.extend((!was_lost).then_some((ticket, own)));
        } else if let Some(resumed) = self.suspended.remove(&ticket) {
            (self.running, self.serials) = resumed;
        } else {
            self.is_lost = true;
        }
    }

    fn take_mark(&mut self, is_generated: bool) -> Option<()> {
        let (depth, kind) = ((self.mark >> 48) as usize, self.mark & 3);
        let function = *self.ids.get((self.mark >> 24 & 0xff_ffff) as usize).filter(|id| **id != 0)?;
        let _ = std::mem::take(&mut self.entering).set((kind == ENTERED).then_some(function));
        self.leaving = (kind == LEAVING).then_some(function);
        if !is_generated {
            self.relist();
        }
        let hosts = self.serials.len();
        if kind == ENTERED {
            self.running.truncate(depth.checked_sub(1)?);
            // Generated code begins its callees itself, even those that the interpreter then runs.
            let is_listed = !is_generated
                && self.running.last().map_or(!self.has_switched || hosts == 0, |caller| {
                    caller.hosts >= hosts && !caller.host.is_some_and(|host| self.is_alive(host))
                });
            self.running.push(Running { function, is_listed, host: None, is_inlined: false, hosts });
        }
        self.running.truncate(depth);
        if kind != LEAVING {
            let host =
                self.serials.last().filter(|_| is_generated).map(|&serial| Host { index: hosts - 1, serial });
            let (own, callers) = self.running.split_last_mut().filter(|(own, _)| own.function == function)?;
            own.is_inlined = host.is_some() && callers.last().is_some_and(|caller| caller.host == host);
            (own.host, own.hosts) = (host, hosts);
        }
        (self.running.len() == depth).then_some(())
    }

    /// The interpreter is running, so it has rebuilt the frames of any guard that has failed.
    fn relist(&mut self) {
        for index in 0..self.running.len() {
            let has_left = self.running[index].host.is_some_and(|host| !self.is_alive(host));
            self.running[index].is_listed |= has_left && self.running[index].is_inlined;
        }
    }
}

impl Truth {
    pub(super) fn path(&mut self, stop: &Stop<'_>) -> Result<Option<CallPath>, Error> {
        let Some(published) = &mut self.published else { return Ok(None) };
        let frames = std::iter::once(stop.frame()).chain(self.stack.callers());
        let generated: Vec<_> = frames.filter(|frame| self.pypy.holds(frame.pc)).collect();
        let path =
            published.observe(stop, &generated, self.pypy.holds(stop.registers.pc)).ok_or_else(|| {
                Error::Unsupported(
                    "the call path that the program publishes is unreadable, or contradicts itself".into(),
                )
            })?;
        Ok(published.is_known().then_some(path))
    }
}
