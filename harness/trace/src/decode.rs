//! Classifies and prints instructions with capstone. The core uses other
//! decoders, so the two cannot share a mistake.

use capstone::arch::{BuildsCapstone, arm, arm64, x86};
use capstone::{Capstone, Insn, Instructions};
use foldhash::HashMap;
use framecheck_recording::{Arch, Memory, Stop};

use crate::Error;
use crate::debugger::Leap;
use crate::truth::signal;

/// What an instruction can do to the stack of frames.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Kind {
    Call,
    /// An instruction that is meant for returning. It may do anything else.
    Return,
    IndirectJump,
    /// A jump to this address, perhaps on a condition.
    Branch(u64),
    SystemCall,
    /// It gives the stack pointer a value from elsewhere.
    LoadsSp,
    /// It uses the return address as data, as no function's first one does.
    TakesReturnAddress,
    /// It lowers the stack pointer and stores there.
    Push,
    LoadExclusive,
    StoreExclusive,
    #[default]
    Other,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Decoded {
    pub kind: Kind,
    pub length: u8,
    /// A call that a condition may skip.
    pub is_conditional: bool,
    /// Where a direct call or jump goes.
    pub target: Option<u64>,
    /// It is a jump with no condition of its own, so what follows it may be data.
    pub always_jumps: bool,
    pub repointing: Option<Repointing>,
}

/// A change of the stack or frame pointer by other than a constant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Repointing {
    /// The frame pointer is loaded from memory, or has a register added.
    Fp,
    /// The stack pointer is set from the frame pointer.
    SpFromFp,
    /// It is lowered, or set from the frame or a register that callees preserve.
    SpWithin,
    /// It has a register added, or is set from anywhere else.
    SpElsewhere,
}

/// The longest instruction of any architecture.
const LONGEST: usize = 15;
/// A store-exclusive follows its load within this many instructions.
const LONGEST_EXCLUSIVE: usize = 16;
/// arm's conditions, in the order of their encoding.
const CONDITIONS: [&str; 14] =
    ["eq", "ne", "hs", "lo", "mi", "pl", "vs", "vc", "hi", "ls", "ge", "lt", "gt", "le"];

/// A disassembler for one architecture.
pub struct Decoder {
    arch: Arch,
    /// By address and Thumb state, with the bytes that were there.
    known: HashMap<(u64, bool), ([u8; LONGEST], Decoded)>,
    /// For the usual instruction set, then for Thumb.
    capstones: [Capstone; 2],
}

fn capstone(arch: Arch, thumb: bool) -> Result<Capstone, Error> {
    let built = match arch {
        Arch::X86_64 => Capstone::new().x86().mode(x86::ArchMode::Mode64).build(),
        Arch::Aarch64 => Capstone::new().arm64().mode(arm64::ArchMode::Arm).build(),
        Arch::Arm => {
            Capstone::new().arm().mode(if thumb { arm::ArchMode::Thumb } else { arm::ArchMode::Arm }).build()
        }
    };
    built.map_err(|error| Error::Unsupported(format!("cannot disassemble {arch}: {error}")))
}

impl Decoder {
    /// Makes one.
    ///
    /// # Errors
    /// Fails if capstone was built without `arch`.
    pub fn new(arch: Arch) -> Result<Self, Error> {
        Ok(Self {
            arch,
            known: HashMap::default(),
            capstones: [capstone(arch, false)?, capstone(arch, true)?],
        })
    }

    fn disassemble(&self, bytes: &[u8], address: u64, thumb: bool) -> Option<Instructions<'_>> {
        self.capstones[usize::from(thumb)].disasm_count(bytes, address, 1).ok()
    }

    /// The instruction that is about to run at `stop`, as text. `name` may
    /// replace each address in its operands.
    pub fn text(&self, stop: &Stop<'_>, name: &dyn Fn(u64) -> Option<String>) -> Option<String> {
        let pc = stop.registers.pc;
        let decoded = self.disassemble(&fetch(stop.memory, pc), pc, stop.is_thumb())?;
        let instruction = decoded.first()?;
        let operands = instruction
            .op_str()?
            .split(' ')
            .map(|word| number(word).and_then(name).unwrap_or_else(|| word.to_owned()));
        let (stem, width) = instruction
            .mnemonic()?
            .split_at(instruction.mnemonic()?.find('.').unwrap_or(instruction.mnemonic()?.len()));
        let text = format!(
            "{stem}{}{width} {}",
            it_condition(stop).unwrap_or_default(),
            operands.collect::<Vec<_>>().join(" ")
        );
        Some(text.trim_end().to_owned())
    }

    /// The instruction that is about to run at `stop`.
    pub(crate) fn decode(&mut self, stop: &Stop<'_>) -> Decoded {
        let decoded = self.decode_at(stop.memory, stop.registers.pc, stop.is_thumb());
        Decoded { is_conditional: decoded.is_conditional || it_condition(stop).is_some(), ..decoded }
    }

    pub(crate) fn decode_at(&mut self, memory: &dyn Memory, address: u64, thumb: bool) -> Decoded {
        let (key, bytes) = ((address, thumb), fetch(memory, address));
        if let Some((_, decoded)) = self.known.get(&key).filter(|(known, _)| *known == bytes) {
            return *decoded;
        }
        // What capstone cannot decode is a newer vector instruction, or faults.
        let unknown = Decoded { length: if self.arch == Arch::X86_64 { 0 } else { 4 }, ..Decoded::default() };
        let decoded = self
            .disassemble(&bytes, address, thumb)
            .and_then(|all| Some(classify(self.arch, all.first()?)))
            .unwrap_or(unknown);
        self.known.insert(key, (bytes, decoded));
        decoded
    }

    /// What must run as one unit from `stop` on, if anything.
    pub(crate) fn leap(&mut self, stop: &Stop<'_>) -> Option<Leap> {
        let (start, first) = (stop.registers.pc, self.decode(stop));
        let (mut next, mut exits) = (start + u64::from(first.length), Vec::new());
        match first.kind {
            Kind::SystemCall if self.arch != Arch::X86_64 => {
                let is_sigreturn = matches!(
                    (self.arch, stop.registers.general[self.arch.system_call_register()]),
                    (Arch::Aarch64, 139) | (Arch::Arm, 119 | 173)
                );
                exits.extend(signal::return_targets(stop).filter(|_| is_sigreturn));
            }
            Kind::LoadExclusive => {
                let last = (0..LONGEST_EXCLUSIVE).find_map(|_| {
                    let decoded = self.decode_at(stop.memory, next, stop.is_thumb());
                    next += u64::from(decoded.length);
                    exits.extend(if let Kind::Branch(target) = decoded.kind { Some(target) } else { None });
                    let leaves =
                        matches!(decoded.kind, Kind::Return | Kind::IndirectJump) && !decoded.is_conditional;
                    (leaves || decoded.kind == Kind::StoreExclusive).then_some(decoded.kind)
                });
                // A load alone reads 64 bits at once. A store that follows its return is another function's.
                if last != Some(Kind::StoreExclusive) {
                    return None;
                }
                exits.retain(|target| !(start..next).contains(target));
            }
            _ => return None,
        }
        exits.push(next);
        exits.sort_unstable();
        exits.dedup();
        Some(Leap { is_exclusive: first.kind == Kind::LoadExclusive, inside: start + 1..next, exits })
    }
}

/// The condition of a Thumb instruction that is inside an IT block.
fn it_condition(stop: &Stop<'_>) -> Option<&'static str> {
    let status = stop.registers.status;
    CONDITIONS
        .get((status >> 12 & 15) as usize)
        .copied()
        .filter(|_| stop.is_thumb() && status & 0x0600_0c00 != 0)
}

/// The bytes at `address`, with zeros for those that are unreadable.
fn fetch(memory: &dyn Memory, address: u64) -> [u8; LONGEST] {
    let mut bytes = [0; LONGEST];
    if (1..=LONGEST).rev().all(|length| memory.read(address, &mut bytes[..length]).is_none()) {
        bytes.fill(0);
    }
    bytes
}

fn number(operand: &str) -> Option<u64> {
    u64::from_str_radix(operand.trim_start_matches('#').strip_prefix("0x")?, 16).ok()
}

fn classify(arch: Arch, instruction: &Insn<'_>) -> Decoded {
    // Prefixes, as in `notrack jmp`, come first; widths and conditions follow a dot.
    let mnemonic = instruction
        .mnemonic()
        .and_then(|words| words.split(' ').next_back()?.split('.').next())
        .unwrap_or_default();
    let operands = instruction.op_str().unwrap_or_default();
    let unconditional = CONDITIONS
        .iter()
        .find_map(|condition| mnemonic.strip_suffix(condition))
        .filter(|_| arch == Arch::Arm && mnemonic != "svc");
    let target = operands.split(' ').next_back().and_then(number);
    let kind = match arch {
        Arch::X86_64 => x86_64(mnemonic, operands),
        Arch::Aarch64 => aarch64(mnemonic, operands, target),
        Arch::Arm => arm(unconditional.unwrap_or(mnemonic), operands, target),
    };
    Decoded {
        kind,
        length: instruction.len() as u8,
        is_conditional: unconditional.is_some(),
        target: number(operands),
        always_jumps: matches!(instruction.mnemonic(), Some("jmp" | "b" | "b.w")),
        repointing: repointing(arch, mnemonic, operands),
    }
}

fn repointing(arch: Arch, mnemonic: &str, operands: &str) -> Option<Repointing> {
    let (sp, fps, preserved): (_, &[_], &[_]) = match arch {
        Arch::X86_64 => ("rsp", &["rbp"], &["rbx", "r12", "r13", "r14", "r15"]),
        Arch::Aarch64 => {
            ("sp", &["x29"], &["x19", "x20", "x21", "x22", "x23", "x24", "x25", "x26", "x27", "x28"])
        }
        Arch::Arm => ("sp", &["r7", "fp"], &["r4", "r5", "r6", "r8", "sb", "sl"]),
    };
    let words = operands.split(|c: char| !c.is_ascii_alphanumeric());
    let mut registers =
        words.filter(|word| word.starts_with(char::is_alphabetic) && !matches!(*word, "qword" | "ptr"));
    let to = if mnemonic == "leave" { return Some(Repointing::SpFromFp) } else { registers.next()? };
    let (from, has_memory) = (registers.find(|from| *from != to), operands.contains('['));
    let is_load = mnemonic == "pop" || mnemonic.starts_with("ld") || (mnemonic == "mov" && has_memory);
    if !is_load && !matches!(mnemonic, "mov" | "lea" | "add" | "sub") {
        return None;
    }
    // A store names its address first, and `ldm` its base.
    if operands.split(',').next()?.contains('[') || mnemonic.starts_with("ldm") {
        return None;
    }
    if to != sp {
        let is_fp = fps.contains(&to) || (mnemonic == "pop" && fps.iter().any(|fp| operands.contains(fp)));
        let is_shifted = mnemonic == "add" && from.is_some_and(|from| from != sp);
        return (is_fp && (is_load || is_shifted)).then_some(Repointing::Fp);
    }
    Some(match from {
        None if !is_load => return None,
        Some(from) if fps.contains(&from) && !is_load => Repointing::SpFromFp,
        Some(_) if mnemonic == "add" => Repointing::SpElsewhere,
        Some(from)
            if mnemonic != "sub" && !fps.contains(&from) && (is_load || !preserved.contains(&from)) =>
        {
            Repointing::SpElsewhere
        }
        _ => Repointing::SpWithin,
    })
}

fn x86_64(mnemonic: &str, operands: &str) -> Kind {
    match mnemonic {
        "call" => Kind::Call,
        "ret" => Kind::Return,
        "jmp" if !operands.starts_with(|c: char| c.is_ascii_digit()) => Kind::IndirectJump,
        "syscall" => Kind::SystemCall,
        "push" if !operands.contains("[rsp]") => Kind::Push,
        "mov" | "xchg" if operands.starts_with("rsp,") => Kind::LoadsSp,
        _ if mnemonic == "pop" || operands.contains("[rsp]") => Kind::TakesReturnAddress,
        _ => Kind::Other,
    }
}

fn aarch64(mnemonic: &str, operands: &str, target: Option<u64>) -> Kind {
    let starts = |prefixes: &[&str]| prefixes.iter().any(|prefix| mnemonic.starts_with(prefix));
    match (mnemonic, target) {
        ("b" | "cbz" | "cbnz" | "tbz" | "tbnz", Some(target)) => Kind::Branch(target),
        ("svc", _) => Kind::SystemCall,
        ("mov", _) if operands.starts_with("sp,") => Kind::LoadsSp,
        ("mov", _) if operands.ends_with("x30") => Kind::TakesReturnAddress,
        ("stp" | "str", _) if operands.contains("[sp, #-") && operands.ends_with('!') => Kind::Push,
        _ if starts(&["bl"]) => Kind::Call,
        _ if starts(&["ret"]) => Kind::Return,
        _ if mnemonic == "br" || starts(&["braa", "brab"]) => Kind::IndirectJump,
        _ if starts(&["ldx", "ldax"]) => Kind::LoadExclusive,
        _ if starts(&["stx", "stlx"]) => Kind::StoreExclusive,
        _ => Kind::Other,
    }
}

fn arm(mnemonic: &str, operands: &str, target: Option<u64>) -> Kind {
    let starts = |prefixes: &[&str]| prefixes.iter().any(|prefix| mnemonic.starts_with(prefix));
    match (mnemonic, target) {
        ("b" | "cbz" | "cbnz", Some(target)) => Kind::Branch(target),
        ("bl" | "blx", _) => Kind::Call,
        ("push", _) => Kind::Push,
        ("str", _) if operands.contains("[sp, #-") && operands.ends_with('!') => Kind::Push,
        ("svc", _) => Kind::SystemCall,
        _ if starts(&["pop", "ldm"]) && operands.ends_with("pc}") => Kind::Return,
        _ if matches!((mnemonic, operands), ("bx", "lr") | ("mov", "pc, lr"))
            || operands.starts_with("pc, [sp") =>
        {
            Kind::Return
        }
        _ if mnemonic == "bx" || (operands.starts_with("pc,") && !starts(&["str"])) => Kind::IndirectJump,
        ("mov" | "ldr", _) if operands.starts_with("sp,") => Kind::LoadsSp,
        _ if starts(&["ldrex", "ldaex"]) => Kind::LoadExclusive,
        _ if starts(&["strex", "stlex"]) => Kind::StoreExclusive,
        _ => Kind::Other,
    }
}
