//! The messages, for a plug-in that is written in Rust.

use std::io::{self, Read, Write};

use super::{Features, HEADER, PAGE, Reply, Request, UNCLAIMED, VERSION, Words, bit, fields, put};
use crate::{Arch, Module, Registers};

/// Room for what a [`Request`] refers to.
#[derive(Default)]
pub struct Parsed {
    module: Option<Module>,
    registers: Registers,
}

/// The next request, or `None` at the end of `input`.
///
/// # Errors
/// Fails if it is garbled, or is from another version of the protocol.
pub fn receive<'a>(
    input: &mut impl Read,
    body: &'a mut Vec<u8>,
    parsed: &'a mut Parsed,
) -> io::Result<Option<Request<'a>>> {
    let mut header = [0; HEADER];
    match input.read_exact(&mut header) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(None),
        other => other?,
    }
    let [kind, length] = fields(&header);
    body.clear();
    input.take(length as u64).read_to_end(body)?;
    decode(kind, Words(body), parsed).map(Some).map_err(io::Error::other)
}

fn decode<'a>(kind: usize, mut body: Words<'a>, parsed: &'a mut Parsed) -> Result<Request<'a>, String> {
    let text = |bytes| str::from_utf8(bytes).map_err(|error| error.to_string());
    Ok(match kind {
        1 if body.take()? == [VERSION] => Request::Hello,
        2 => {
            let [number] = body.take()?;
            Request::Target(
                Arch::ALL.into_iter().find(|arch| bit(*arch) == number).ok_or("an unknown architecture")?,
            )
        }
        3 => {
            let [bias, length] = body.take()?;
            let (name, file) = body.0.split_at_checked(length as usize).ok_or("a name is too long")?;
            Request::Module(parsed.module.insert(Module {
                name: text(name)?.into(),
                file: file.into(),
                bias,
            }))
        }
        4 => Request::Unload { bias: body.take::<1>()?[0], name: text(body.0)? },
        5 => match body.take()? {
            [address] if address % PAGE + body.0.len() as u64 <= PAGE => {
                Request::Memory { address, bytes: body.0 }
            }
            _ => return Err("memory is not within one page".into()),
        },
        6 => Request::Forget,
        7 => {
            let [number, may_read, pc, status] = body.take()?;
            parsed.registers = Registers { pc, status, general: body.take()? };
            Request::Stop { number, may_read: may_read != 0, registers: &parsed.registers }
        }
        8 => Request::Hint(text(body.0)?),
        9 => Request::Done,
        _ => return Err(format!("no request of version {VERSION} has the kind {kind} and this body")),
    })
}

impl Reply {
    /// Writes it to `out`, and flushes that.
    ///
    /// # Errors
    /// Fails if `out` does.
    pub fn send(&self, out: &mut impl Write) -> io::Result<()> {
        let mut bytes = Vec::new();
        match self {
            Self::Claims {
                name,
                arches,
                features: Features { every_instruction, caller_sp, inlined, tables },
            } => {
                let flags = [every_instruction, caller_sp, inlined, tables].into_iter().zip(0..);
                let flags = flags.map(|(flag, index)| u64::from(*flag) << index).sum();
                put(
                    &mut bytes,
                    101,
                    &[VERSION, arches.iter().copied().map(bit).sum(), flags],
                    &[name.as_bytes()],
                );
            }
            Self::Answer { number, frames, scopes, stopped } => {
                let mut words =
                    vec![*number, stopped.is_some().into(), frames.len() as u64, scopes.len() as u64];
                words.extend(frames.iter().flat_map(|frame| [frame.pc, frame.sp]));
                words.extend(scopes.iter().flat_map(|scope| {
                    let frame = scope.frame.map_or(u64::MAX, |frame| frame as u64);
                    [frame, scope.function, scope.position.map_or(u64::MAX, i64::cast_unsigned)]
                }));
                put(&mut bytes, 102, &words, &[stopped.as_deref().unwrap_or_default().as_bytes()]);
            }
            Self::Unclaimed { number, why } => {
                put(&mut bytes, 102, &[*number, UNCLAIMED, 0, 0], &[why.as_bytes()])
            }
            Self::Read(address) => put(&mut bytes, 103, &[*address], &[]),
        }
        out.write_all(&bytes).and_then(|()| out.flush())
    }
}
