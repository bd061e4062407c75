//! The template interpreter's codelets (`interpreter/interpreter.hpp`, `code/stubs.hpp`).

use core::ops::Range;

use framecheck_core::{Address, Error, Memory};

use crate::field::{Field, past};
use crate::tables::{AttachError, Tables};
use crate::{HotSpot, Text};

/// What the description of each method entry has, at or near its start.
const METHOD_ENTRY: &[u8] = b"method entry point";
/// There is one for each bytecode, and a few dozen more.
const MOST_CODELETS: u32 = 4096;

/// One part of the interpreter.
#[derive(Clone, Debug)]
pub struct Codelet {
    /// Its instructions.
    pub code: Range<Address>,
    /// What it does, such as `iload` or `return entry points`.
    pub description: Text,
    /// Whether it starts a method, and so builds a frame. All others run in one.
    pub is_method_entry: bool,
    /// Whether it is the code of a bytecode.
    pub is_template: bool,
}

#[derive(Clone)]
pub(crate) struct Interpreter {
    queue: Field,
    buffer: Field,
    begin: Field,
    end: Field,
    size: Field,
    description: Field,
    bytecode: Field,
    header: u64,
}

impl Interpreter {
    pub fn new(tables: &Tables) -> Result<Self, AttachError> {
        Ok(Self {
            queue: tables.field(&["AbstractInterpreter::_code"])?,
            buffer: tables.field(&["StubQueue::_stub_buffer"])?,
            begin: tables.field(&["StubQueue::_queue_begin"])?,
            end: tables.field(&["StubQueue::_queue_end"])?,
            size: tables.field(&["InterpreterCodelet::_size"])?,
            description: tables.field(&["InterpreterCodelet::_description"])?,
            bytecode: tables.field(&["InterpreterCodelet::_bytecode"])?,
            header: tables.size("InterpreterCodelet")?,
        })
    }
}

impl HotSpot {
    /// The codelet that holds `address`, which is in the interpreter's blob.
    ///
    /// # Errors
    /// Fails if the codelets are unreadable, or none holds it.
    pub fn codelet_at(&self, memory: &dyn Memory, address: Address) -> Result<Codelet, Error> {
        let fields = &self.interpreter;
        let queue = fields.queue.global(memory)?;
        let buffer = fields.buffer.pointer(memory, queue)?;
        let last = past(buffer, fields.end.count(memory, queue)?)?;
        let mut codelet = past(buffer, fields.begin.count(memory, queue)?)?;
        for _ in 0..MOST_CODELETS {
            let end = past(codelet, fields.size.count(memory, codelet)?)?;
            if end > last {
                break;
            }
            if (codelet..end).contains(&address) {
                let start =
                    past(codelet, fields.header)?.0.checked_next_multiple_of(self.port.entry_alignment);
                let description = Text::terminated(fields.description.pointer(memory, codelet)?);
                return Ok(Codelet {
                    code: Address(start.ok_or(Error::Metadata(address))?)..end,
                    description,
                    is_method_entry: description
                        .read(memory, &mut [0; 32])?
                        .windows(METHOD_ENTRY.len())
                        .any(|part| part == METHOD_ENTRY),
                    is_template: fields.bytecode.number(memory, codelet)? >= 0,
                });
            }
            codelet = end;
        }
        Err(Error::Metadata(address))
    }
}
