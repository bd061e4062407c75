//! Runs the DWARF expressions of unwind tables, without allocating.

use framecheck_core::{Address, Context, Error, Memory};
use gimli::{
    Encoding, Evaluation, EvaluationResult, EvaluationStorage, Expression, Location, Piece, Register, Value,
    X86_64,
};

use crate::eh_frame::{Bytes, general};

/// An expression can branch backwards, so it could run for ever.
const MOST_OPERATIONS: u32 = 1000;

struct OnStack;

impl<'a> EvaluationStorage<Bytes<'a>> for OnStack {
    type Stack = [Value; 32];
    type ExpressionStack = [(Bytes<'a>, Bytes<'a>); 1];
    type Result = [Piece<Bytes<'a>>; 1];
}

/// The value of a DWARF register in `frame`.
pub(crate) fn register(frame: &Context, register: Register) -> Result<u64, Error> {
    frame.registers.get(general(register).ok_or(Error::NoLocation)?)
}

/// Evaluates `expression` with `cfa`, if given, on its stack.
pub(crate) fn evaluate(
    expression: Expression<Bytes<'_>>,
    encoding: Encoding,
    cfa: Option<Address>,
    memory: &dyn Memory,
    frame: &Context,
) -> Result<Address, Error> {
    let malformed = Error::Metadata(frame.pc.address);
    let mut evaluation = Evaluation::<_, OnStack>::new_in(expression.0, encoding);
    evaluation.set_max_iterations(MOST_OPERATIONS);
    if let Some(cfa) = cfa {
        evaluation.set_initial_value(cfa.0);
    }
    let mut step = evaluation.evaluate();
    loop {
        step = match step.map_err(|_| malformed)? {
            EvaluationResult::Complete => break,
            EvaluationResult::RequiresMemory { address, size, .. } => {
                evaluation.resume_with_memory(Value::Generic(memory.unsigned(Address(address), size.into())?))
            }
            EvaluationResult::RequiresRegister { register: wanted, .. } => {
                // The rule for an x86_64 PLT computes with the pc.
                let pc = |error| if wanted == X86_64::RA { Ok(frame.pc.address.0) } else { Err(error) };
                evaluation.resume_with_register(Value::Generic(register(frame, wanted).or_else(pc)?))
            }
            _ => return Err(malformed),
        };
    }
    match evaluation.as_result() {
        [Piece { location: Location::Address { address }, .. }] => Ok(Address(*address)),
        _ => Err(malformed),
    }
}
