//! Classifies and prints instructions with capstone. The core uses another
//! decoder, so the two cannot share a mistake.

use std::collections::HashMap;

use capstone::arch::{BuildsCapstone, x86};
use capstone::{Capstone, Insn};
use framecheck_recording::{Arch, Memory, Stop};

use crate::Error;

/// What an instruction can do to the stack of frames.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Kind {
    Call,
    /// An instruction that is meant for returning. It may do anything else.
    Return,
    IndirectJump,
    SystemCall,
    /// It gives the stack pointer a value from elsewhere.
    LoadsSp,
    /// It uses the return address as data, as no function's first one does.
    TakesReturnAddress,
    #[default]
    Other,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Decoded {
    pub kind: Kind,
    pub length: u8,
}

/// The longest instruction of any architecture.
const LONGEST: usize = 15;

/// A disassembler for one architecture.
pub struct Decoder {
    capstone: Capstone,
    /// By address, with the bytes that were there.
    known: HashMap<u64, ([u8; LONGEST], Decoded)>,
}

impl Decoder {
    /// Makes one.
    ///
    /// # Errors
    /// Fails if capstone was built without `arch`.
    pub fn new(arch: Arch) -> Result<Self, Error> {
        let capstone = match arch {
            Arch::X86_64 => Capstone::new().x86().mode(x86::ArchMode::Mode64).build(),
        };
        let capstone =
            capstone.map_err(|error| Error::Unsupported(format!("cannot disassemble {arch}: {error}")))?;
        Ok(Self { capstone, known: HashMap::new() })
    }

    /// The instruction that is about to run at `stop`, as text. `name` may
    /// replace each address in its operands.
    pub fn text(&self, stop: &Stop<'_>, name: &dyn Fn(u64) -> Option<String>) -> Option<String> {
        let pc = stop.registers.pc;
        let decoded = self.capstone.disasm_count(&fetch(stop.memory, pc), pc, 1).ok()?;
        let instruction = decoded.first()?;
        let operands = instruction.op_str()?.split(' ').map(|word| {
            let number = word
                .trim_start_matches('#')
                .strip_prefix("0x")
                .and_then(|digits| u64::from_str_radix(digits, 16).ok());
            number.and_then(name).unwrap_or_else(|| word.to_owned())
        });
        let text = format!("{} {}", instruction.mnemonic()?, operands.collect::<Vec<_>>().join(" "));
        Some(text.trim_end().to_owned())
    }

    /// The instruction that is about to run at `stop`.
    pub(crate) fn decode(&mut self, stop: &Stop<'_>) -> Decoded {
        let pc = stop.registers.pc;
        let bytes = fetch(stop.memory, pc);
        if let Some((_, decoded)) = self.known.get(&pc).filter(|(known, _)| *known == bytes) {
            return *decoded;
        }
        // What capstone cannot decode is a newer vector instruction, or faults.
        let instructions = self.capstone.disasm_count(&bytes, pc, 1).ok();
        let decoded = instructions.as_ref().and_then(|all| all.first()).map(classify).unwrap_or_default();
        self.known.insert(pc, (bytes, decoded));
        decoded
    }
}

/// The bytes at `address`, with zeros for those that are unreadable.
fn fetch(memory: &dyn Memory, address: u64) -> [u8; LONGEST] {
    let mut bytes = [0; LONGEST];
    if (1..=LONGEST).rev().all(|length| memory.read(address, &mut bytes[..length]).is_none()) {
        bytes.fill(0);
    }
    bytes
}

fn classify(instruction: &Insn<'_>) -> Decoded {
    // Prefixes, as in `notrack jmp`, come first.
    let mnemonic = instruction.mnemonic().and_then(|words| words.split(' ').next_back()).unwrap_or_default();
    let operands = instruction.op_str().unwrap_or_default();
    let kind = match mnemonic {
        "call" => Kind::Call,
        "ret" => Kind::Return,
        "jmp" if !operands.starts_with(|c: char| c.is_ascii_digit()) => Kind::IndirectJump,
        "syscall" => Kind::SystemCall,
        "mov" | "xchg" if operands.starts_with("rsp,") => Kind::LoadsSp,
        _ if mnemonic == "pop" || operands.contains("[rsp]") => Kind::TakesReturnAddress,
        _ => Kind::Other,
    };
    Decoded { kind, length: instruction.len() as u8 }
}
