//! The messages between framecheck and a plug-in. `docs/plug-ins.md` specifies them.
//!
//! A message is a 32-bit kind, a 32-bit length, and that many bytes: 64-bit words, and then
//! perhaps some text or data. All numbers are little-endian.

mod pages;
mod serving;

pub use self::pages::{Change, Pages, encode_changes, page_of};
pub use self::serving::{Parsed, receive};
use crate::{Arch, Frame, Module, Registers};

/// The version that is spoken.
pub const VERSION: u64 = 1;
/// Memory is readable in pages of this size.
pub const PAGE: u64 = 4096;
/// No reply may be longer. That is room for two million frames.
pub const LONGEST_REPLY: usize = 32 << 20;

const HEADER: usize = 8;
/// An answer's `has stopped`, if the stop is outside what the unwinder can be told.
const UNCLAIMED: u64 = 2;

/// What framecheck sends.
#[derive(Clone, Copy)]
#[expect(missing_docs, reason = "the fields are those of the specification")]
pub enum Request<'a> {
    /// The first message.
    Hello,
    /// The instruction set of all that follows.
    Target(Arch),
    /// A file has been loaded.
    Module(&'a Module),
    /// One has gone.
    Unload { bias: u64, name: &'a str },
    /// Bytes within one page.
    Memory { address: u64, bytes: &'a [u8] },
    /// No page is known any more.
    Forget,
    /// A stop to answer.
    Stop { number: u64, may_read: bool, registers: &'a Registers },
    /// What an embedder would tell an unwinder.
    Hint(&'a str),
    /// The end of the response to a [`Reply::Read`].
    Done,
}

impl Request<'_> {
    /// Appends it to `out`.
    pub fn encode(self, out: &mut Vec<u8>) {
        let mut put = |kind, words: &[u64], rest: &[&[u8]]| put(out, kind, words, rest);
        match self {
            Self::Hello => put(1, &[VERSION], &[]),
            Self::Target(arch) => put(2, &[bit(arch)], &[]),
            Self::Module(it) => put(3, &[it.bias, it.name.len() as u64], &[it.name.as_bytes(), &it.file]),
            Self::Unload { bias, name } => put(4, &[bias], &[name.as_bytes()]),
            Self::Memory { address, bytes } => put(5, &[address], &[bytes]),
            Self::Forget => put(6, &[], &[]),
            Self::Stop { number, may_read, registers: Registers { pc, general, status } } => {
                put(7, &[&[number, may_read.into(), *pc, *status], &general[..]].concat(), &[]);
            }
            Self::Hint(text) => put(8, &[], &[text.as_bytes()]),
            Self::Done => put(9, &[], &[]),
        }
    }
}

fn put(out: &mut Vec<u8>, kind: u32, words: &[u64], rest: &[&[u8]]) {
    let length = 8 * words.len() + rest.iter().map(|part| part.len()).sum::<usize>();
    out.extend([kind, length as u32].into_iter().flat_map(u32::to_le_bytes));
    out.extend(words.iter().flat_map(|word| word.to_le_bytes()));
    rest.iter().for_each(|part| out.extend_from_slice(part));
}

/// A message's kind and length.
fn fields(header: &[u8; HEADER]) -> [usize; 2] {
    [0, 1].map(|index| u32::from_le_bytes(header.as_chunks().0[index]) as usize)
}

fn bit(arch: Arch) -> u64 {
    match arch {
        Arch::X86_64 => 1,
        Arch::Aarch64 => 2,
        Arch::Arm => 4,
    }
}

/// What a plug-in sends.
#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the fields are those of the specification")]
pub enum Reply {
    /// What it is, and what it can do.
    Claims { name: String, arches: Vec<Arch>, features: Features },
    /// The stack at a stop, and the reason if that is not all of it.
    Answer { number: u64, frames: Vec<Frame>, scopes: Vec<Scope>, stopped: Option<String> },
    /// Its interface cannot express this stop, for this reason.
    Unclaimed { number: u64, why: String },
    /// It wants the page that holds this address.
    Read(u64),
}

/// The flags among a plug-in's claims, from the lowest bit on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the fields are those of the specification")]
pub struct Features {
    pub every_instruction: bool,
    pub caller_sp: bool,
    pub inlined: bool,
    pub tables: bool,
}

/// A logical frame in an answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scope {
    /// The index of its machine frame, if it has a known one.
    pub frame: Option<usize>,
    /// The runtime's number for the function.
    pub function: u64,
    /// Its line.
    pub position: Option<i64>,
}

/// The rest of a message's body.
struct Words<'a>(&'a [u8]);

impl Words<'_> {
    fn take<const N: usize>(&mut self) -> Result<[u64; N], String> {
        let bytes = self.0.split_off(..8 * N).ok_or("a message is too short for its fields")?;
        Ok(std::array::from_fn(|index| u64::from_le_bytes(bytes.as_chunks().0[index])))
    }

    fn rows<const N: usize, T>(
        &mut self,
        count: u64,
        make: impl Fn([u64; N]) -> T,
    ) -> Result<Vec<T>, String> {
        (0..count).map(|_| self.take().map(&make)).collect()
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.0[..self.0.len().min(200)]).into()
    }
}

impl Reply {
    /// Takes the first reply off `bytes`, or returns `None` if it is not all there yet.
    ///
    /// # Errors
    /// Says how it is garbled.
    pub fn decode(bytes: &mut &[u8]) -> Result<Option<Self>, String> {
        let Some((header, rest)) = bytes.split_first_chunk::<HEADER>() else { return Ok(None) };
        let [kind, length] = fields(header);
        if !(101..=103).contains(&kind) {
            return Err(format!(
                "`{}` starts no message; standard output is for the protocol alone",
                header.escape_ascii()
            ));
        } else if length > LONGEST_REPLY {
            return Err(format!("a message of {length} bytes is over the limit of {LONGEST_REPLY}"));
        }
        let Some((body, rest)) = rest.split_at_checked(length) else { return Ok(None) };
        *bytes = rest;
        let mut body = Words(body);
        Ok(Some(match kind {
            101 => Self::claims(&mut body)?,
            102 => Self::answer(&mut body)?,
            _ => Self::Read(body.take::<1>()?[0]),
        }))
    }

    fn claims(body: &mut Words<'_>) -> Result<Self, String> {
        let [version] = body.take()?;
        if version != VERSION {
            return Err(format!(
                "it speaks version {version} of the protocol, and framecheck speaks {VERSION}"
            ));
        }
        let [arches, flags] = body.take()?;
        let arches = Arch::ALL.into_iter().filter(|arch| arches & bit(*arch) != 0).collect();
        let [every_instruction, caller_sp, inlined, tables] = [1, 2, 4, 8].map(|flag| flags & flag != 0);
        let features = Features { every_instruction, caller_sp, inlined, tables };
        Ok(Self::Claims { name: body.text(), arches, features })
    }

    fn answer(body: &mut Words<'_>) -> Result<Self, String> {
        let [number, has_stopped, frames, scopes] = body.take()?;
        let frames = body.rows(frames, |[pc, sp]| Frame { pc, sp })?;
        let scopes = body.rows(scopes, |[frame, function, position]| Scope {
            frame: usize::try_from(frame).ok().filter(|_| frame != u64::MAX),
            function,
            position: (position != u64::MAX).then_some(position.cast_signed()),
        })?;
        if has_stopped == UNCLAIMED {
            return Ok(Self::Unclaimed { number, why: body.text() });
        }
        Ok(Self::Answer { number, frames, scopes, stopped: (has_stopped != 0).then(|| body.text()) })
    }
}
