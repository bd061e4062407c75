//! Which Java method each true machine frame runs, for profilers that give names and no addresses.
//!
//! A compiled frame's method is the owner of its code. An interpreted frame's is the one that was
//! in the method register when control came to a method entry. No frame's slots are read, and no scope.

use std::rc::Rc;

use framecheck_recording::{Frame, Stop};

use super::code_map::{CodeMap, Kind as Code, Piece, Purpose};
use super::method_names::MethodNames;
use crate::{Base, Error, Event, Seen};

/// x86_64's `rbx`.
const METHOD_REGISTER: usize = 3;

/// A machine frame that runs a Java method.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct JavaFrame {
    /// As [`JavaFrame::name`] spells it. The truth has none for an interpreted frame that it did not see begin.
    pub method: Option<Rc<str>>,
    /// If not, it is interpreted.
    pub is_compiled: bool,
    /// An answer need not have it: the interpreter may have yet to build it or may have taken it
    /// down, or its code only passes on a call.
    pub is_optional: bool,
}

impl JavaFrame {
    /// `class.name(descriptor)`. The VM and JVMTI end a hidden class's name in different ways, with
    /// a number that is left out.
    pub fn name(class: &str, name: &str, descriptor: &str) -> Rc<str> {
        let numbered = class.rsplit_once(['+', '.', '/']);
        let class = numbered
            .filter(|(_, end)| end.starts_with(|c: char| c.is_ascii_digit()))
            .map_or(class, |it| it.0);
        let name = format!("{}.{name}", class.replace('/', "."));
        if is_linker(&name) { name } else { name + descriptor }.into()
    }
}

/// Whether it is one of the methods that pass on a call through a method handle. They never build
/// a frame, and the VM makes a copy for each descriptor.
fn is_linker(method: &str) -> bool {
    let name = method.strip_prefix("java.lang.invoke.MethodHandle.");
    name.is_some_and(|name| name == "invokeBasic" || name.starts_with("linkTo"))
}

/// What is known of the machine frame at one depth.
struct Slot {
    pc: u64,
    piece: Piece,
    java: Option<JavaFrame>,
    /// It is a subroutine of the interpreter's, within its caller's Java frame.
    is_subroutine: bool,
    /// Its frame pointer, once it has been seen to start or resume a bytecode.
    fp: Option<u64>,
}

/// Follows the stops of one thread of an x86_64 JVM.
pub struct JavaFrames {
    map: CodeMap,
    names: MethodNames,
    /// Oldest first, above `base`.
    slots: Vec<Slot>,
    base: Base,
}

impl JavaFrames {
    /// For the JVM that is loaded at `stop`, if any.
    ///
    /// # Errors
    /// Fails if its tables lack a field.
    pub fn find(stop: &Stop<'_>) -> Result<Option<Self>, Error> {
        let found = CodeMap::find(stop)?.zip(MethodNames::find(stop)?);
        Ok(found.map(|(map, names)| Self { map, names, slots: Vec::new(), base: Base::Outermost }))
    }

    /// Takes the next stop. Returns an item for its own frame and for each known caller, newest
    /// first. Those of native code, stubs and adapters are `None`.
    pub fn observe(&mut self, seen: &Seen<'_>) -> Vec<Option<JavaFrame>> {
        let frames: Vec<_> = std::iter::once(seen.stop.frame()).chain(seen.stack.callers()).collect();
        let is_same_base = std::mem::replace(&mut self.base, seen.stack.base) == self.base;
        self.slots.truncate(if is_same_base { frames.len() } else { 0 });
        for (depth, frame) in frames.iter().rev().enumerate() {
            let is_newest = depth + 1 == frames.len();
            if depth == self.slots.len() {
                let is_called = is_newest && seen.event != Some(Event::InterpreterCall);
                let is_subroutine =
                    is_called && self.slots.last().is_some_and(|it| self.is_interpreter(it.pc));
                self.slots.push(Slot { pc: 0, piece: Piece::NATIVE, java: None, is_subroutine, fp: None });
            }
            self.move_to(&seen.stop, depth, frame.pc, is_newest);
        }
        self.check_newest(&seen.stop, frames.get(1));
        self.slots.iter().rev().map(|slot| slot.java.clone()).collect()
    }

    fn is_interpreter(&self, pc: u64) -> bool {
        self.map.interpreter().contains(&pc)
    }

    /// Notes that the frame at `depth` is at `pc`.
    fn move_to(&mut self, stop: &Stop<'_>, depth: usize, pc: u64, is_newest: bool) {
        let slot = &mut self.slots[depth];
        if std::mem::replace(&mut slot.pc, pc) == pc || slot.piece.extent.contains(&pc) {
            return;
        }
        let piece = self.map.piece(stop.memory, pc);
        let name = |method| {
            self.names
                .of(stop, method)
                .map(|[class, name, descriptor]| JavaFrame::name(&class, &name, &descriptor))
        };
        let interpreted = |method| JavaFrame { method, is_compiled: false, is_optional: true };
        // A frame that is new to us may be anywhere within its code.
        let has_jumped = is_newest && (slot.piece.kind != Code::Native || depth > 0);
        slot.java = match &piece.kind {
            Code::Compiled { .. } => {
                let method = self.names.compiled_from(stop, piece.extent.start).and_then(name);
                // A call that does not lead to an entry leads to a stub within the caller's own code.
                let is_stub = slot.piece.kind == Code::Native && has_jumped && !piece.is_entry(pc);
                let is_optional = is_stub || method.as_deref().is_some_and(is_linker);
                Some(JavaFrame { method, is_compiled: true, is_optional })
            }
            _ if slot.is_subroutine || !self.map.interpreter().contains(&pc) => None,
            Code::MethodEntry if has_jumped => {
                Some(interpreted(name(stop.registers.general[METHOD_REGISTER])))
            }
            _ => slot.java.take().filter(|java| !java.is_compiled).or(Some(interpreted(None))),
        };
        let is_at_bytecode = match piece.kind {
            Code::Template(purpose) => {
                purpose == Purpose::Returns || (purpose == Purpose::Other && has_jumped)
            }
            _ => false,
        };
        if is_newest && is_at_bytecode {
            slot.fp = Some(stop.registers.general[stop.process.arch.fp()]);
        }
        slot.piece = piece;
    }

    /// An interpreted frame is there for as long as the frame pointer is its own.
    fn check_newest(&mut self, stop: &Stop<'_>, caller: Option<&Frame>) {
        let Some(Slot { java: Some(java), fp: own, .. }) = self.slots.last_mut() else { return };
        if java.is_compiled {
            return;
        }
        let fp = stop.registers.general[stop.process.arch.fp()];
        let is_built = caller.map_or(*own == Some(fp), |caller| (stop.frame().sp..caller.sp).contains(&fp));
        java.is_optional = !is_built;
    }
}
