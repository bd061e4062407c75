//! Reads `.eh_frame` through gimli, with all working memory on the stack.

use alloc::vec::Vec;
use core::ops::Range;

use framecheck_core::{
    Abi, Address, Base, Context, Error, Layout, Memory, Pc, PcKind, Reg, RegSet, Registers, Rule, Source,
};
use gimli::{
    BaseAddresses, CfaRule, CieOrFde, EhFrameOffset, EndianSlice, FrameDescriptionEntry, LittleEndian,
    Register, RegisterRule, UnwindContext, UnwindContextStorage, UnwindExpression, UnwindSection,
    UnwindTableRow, Vendor,
};

use crate::expression;

pub(crate) type Bytes<'a> = EndianSlice<'a, LittleEndian>;
type Fde<'a> = FrameDescriptionEntry<Bytes<'a>>;
type Row = UnwindTableRow<usize, OnStack>;

/// Room for a signal frame's registers and three remembered states.
struct OnStack;

impl UnwindContextStorage<usize> for OnStack {
    type Rules = [(Register, RegisterRule<usize>); 48];
    type Stack = [Row; 5];
}

/// The code that one FDE covers.
pub(crate) struct Coverage {
    pub extent: Range<Address>,
    /// `None` if its rules contradict themselves.
    pub fde: Option<usize>,
    /// Its first row is that of a function's entry.
    pub starts_at_entry: bool,
}

/// A copy of one `.eh_frame` section.
pub(crate) struct EhFrame {
    pub bytes: Vec<u8>,
    abi: &'static Abi,
    bases: BaseAddresses,
    bias: u64,
}

impl EhFrame {
    /// `address` is the section's link address.
    pub fn new(abi: &'static Abi, bytes: &[u8], address: u64, bias: u64) -> Self {
        Self { bytes: bytes.to_vec(), abi, bases: BaseAddresses::default().set_eh_frame(address), bias }
    }

    fn section(&self) -> gimli::EhFrame<Bytes<'_>> {
        let mut section = gimli::EhFrame::new(&self.bytes, LittleEndian);
        section.set_address_size(self.abi.word);
        // Only aarch64 uses the one opcode that this enables.
        section.set_vendor(Vendor::AArch64);
        section
    }

    /// Lists every FDE.
    pub fn coverage(&self) -> gimli::Result<Vec<Coverage>> {
        let section = self.section();
        let at_entry = Rule::Layout(self.abi.entry_layout());
        let mut found = Vec::new();
        let mut entries = section.entries(&self.bases);
        while let Some(entry) = entries.next()? {
            let CieOrFde::Fde(partial) = entry else { continue };
            let fde = partial.parse(gimli::EhFrame::cie_from_offset)?;
            let start = Address(fde.initial_address().wrapping_add(self.bias));
            let first = self.with_row(&fde, start, |row| Ok(self.rule_of(&fde, row)));
            let false_base = self.abi.link.and_then(|link| self.false_base(&fde, link));
            // libffi's call on aarch64 counts from an argument, which lies above its caller's stack pointer.
            let is_argument =
                |reg| self.abi.link.is_some() && !self.abi.preserved.with(self.abi.sp).contains(reg);
            let from_argument = matches!(&first, Ok(Rule::Layout(Layout { caller_sp: Source::Value(Base::Register(reg), _), .. })) if is_argument(*reg));
            found.push(Coverage {
                extent: start..Address(start.0.saturating_add(fde.len())),
                fde: (false_base.is_none() && !from_argument).then(|| fde.offset()),
                starts_at_entry: match false_base {
                    Some(base) => first == Ok(at_entry.clone()) && base != dwarf(self.abi.sp),
                    None => from_argument || first == Ok(at_entry.clone()),
                },
            });
        }
        Ok(found)
    }

    /// The CFA's register in a row that saves `link` at or above the CFA, which
    /// then cannot be the caller's stack pointer.
    ///
    /// glibc has two such on aarch64: `longjmp` counts from its buffer, and the
    /// lazy-binding resolver leaves out what the PLT pushed before jumping to it.
    fn false_base(&self, fde: &Fde<'_>, link: Reg) -> Option<Register> {
        let (section, mut context) = (self.section(), UnwindContext::<usize, OnStack>::new_in());
        let mut rows =
            fde.rows(&section, &self.bases, &mut context).ok().filter(|_| !fde.is_signal_trampoline())?;
        loop {
            let row = rows.next_row().ok()??;
            if let (Some(RegisterRule::Offset(0..)), CfaRule::RegisterAndOffset { register, .. }) =
                (row.register(dwarf(link)), row.cfa())
            {
                return Some(*register);
            }
        }
    }

    fn fde(&self, offset: usize, pc: Pc) -> Result<Fde<'_>, Error> {
        let fde = self.section().fde_from_offset(
            &self.bases,
            EhFrameOffset(offset),
            gimli::EhFrame::cie_from_offset,
        );
        fde.map_err(|_| Error::Metadata(pc.address))
    }

    fn with_row<T>(
        &self,
        fde: &Fde<'_>,
        at: Address,
        read: impl FnOnce(&Row) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut context = UnwindContext::<usize, OnStack>::new_in();
        let row = fde.unwind_info_for_address(
            &self.section(),
            &self.bases,
            &mut context,
            at.0.wrapping_sub(self.bias),
        );
        read(row.map_err(|_| Error::Metadata(at))?)
    }

    /// The rule that the FDE at `offset` gives for `pc`.
    pub fn rule(&self, offset: usize, pc: Pc) -> Result<Rule, Error> {
        let fde = self.fde(offset, pc)?;
        self.with_row(&fde, pc.inside(), |row| Ok(self.rule_of(&fde, row)))
    }

    fn rule_of(&self, fde: &Fde<'_>, row: &Row) -> Rule {
        let return_address = fde.cie().return_address_register();
        if row.register(return_address) == Some(RegisterRule::Undefined) {
            Rule::Outermost
        } else if fde.is_signal_trampoline() {
            Rule::Resume
        } else {
            self.layout_of(row, return_address).map_or(Rule::Expression, Rule::Layout)
        }
    }

    fn layout_of(&self, row: &Row, return_address: Register) -> Option<Layout> {
        let CfaRule::RegisterAndOffset { register, offset } = *row.cfa() else { return None };
        // `longjmp` gives the stack pointer a rule, so its CFA is something else.
        if row.register(dwarf(self.abi.sp)).is_some() {
            return None;
        }
        let caller_sp = Source::Value(Base::Register(general(register)?), offset.try_into().ok()?);
        let mut layout = Layout::new(self.abi, caller_sp, source(row, return_address)?);
        for reg in self.abi.preserved.iter() {
            layout.set(reg, source(row, dwarf(reg))?);
        }
        Some(layout)
    }

    /// Runs a row that no [`Layout`] can express.
    pub fn evaluate(&self, offset: usize, memory: &dyn Memory, frame: &Context) -> Result<Context, Error> {
        let fde = self.fde(offset, frame.pc)?;
        let run = |expression: &UnwindExpression<usize>, cfa| {
            let bytes = expression.get(&self.section()).map_err(|_| Error::Metadata(frame.pc.address))?;
            expression::evaluate(bytes, fde.cie().encoding(), cfa, memory, frame)
        };
        self.with_row(&fde, frame.pc.inside(), |row| {
            let own = |register| expression::register(frame, register);
            let cfa = match row.cfa() {
                CfaRule::RegisterAndOffset { register, offset } => {
                    Address(own(*register)?).offset(*offset)?
                }
                CfaRule::Expression(expression) => run(expression, None)?,
            };
            let load = |address| memory.word(self.abi.arch, address);
            let value = |register| match row.register(register) {
                None if register == dwarf(self.abi.sp) => Ok(cfa.0),
                None | Some(RegisterRule::SameValue) => own(register),
                Some(RegisterRule::Register(other)) => own(other),
                Some(RegisterRule::Offset(offset)) => load(cfa.offset(offset)?),
                Some(RegisterRule::ValOffset(offset)) => Ok(cfa.offset(offset)?.0),
                Some(RegisterRule::Expression(expression)) => load(run(&expression, Some(cfa))?),
                Some(RegisterRule::ValExpression(expression)) => Ok(run(&expression, Some(cfa))?.0),
                Some(_) => Err(Error::NoLocation),
            };

            let mut pc = self.abi.return_address(value(fde.cie().return_address_register())?);
            let mut wanted = self.abi.preserved;
            if fde.is_signal_trampoline() {
                pc.kind = PcKind::Interrupted;
                wanted = RegSet(u32::MAX);
            }
            let mut registers = Registers::default();
            for reg in wanted.iter() {
                if let Ok(value) = value(dwarf(reg)) {
                    registers.set(reg, value);
                }
            }
            registers.set(self.abi.sp, value(dwarf(self.abi.sp))?);
            Ok(Context { pc, registers })
        })
    }
}

fn dwarf(reg: Reg) -> Register {
    Register(reg.0.into())
}

pub(crate) fn general(register: Register) -> Option<Reg> {
    register.0.try_into().ok().map(Reg)
}

fn source(row: &Row, register: Register) -> Option<Source> {
    let own = |register| Some(Source::Value(Base::Register(general(register)?), 0));
    match row.register(register) {
        None | Some(RegisterRule::SameValue) => own(register),
        Some(RegisterRule::Register(other)) => own(other),
        Some(RegisterRule::Offset(offset)) => Some(Source::Memory(Base::CallerSp, offset.try_into().ok()?)),
        Some(RegisterRule::ValOffset(offset)) => Some(Source::Value(Base::CallerSp, offset.try_into().ok()?)),
        Some(RegisterRule::Undefined) => Some(Source::Unknown),
        Some(_) => None,
    }
}
