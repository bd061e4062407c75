//! What the worker tells its parent: little-endian words, led by a tag.

use std::io::{self, Read, Write};

use framecheck_recording::{Arch, Frame, Registers};
use nix::errno::Errno;

use super::Mirror;

/// Stops are sent in batches of this many bytes.
pub(super) const BUFFER: usize = 64 << 10;

const CHANGE: u64 = 0;
const STOP: u64 = 1;
const FAULT: u64 = 2;
const SET_UP_FAILED: u64 = 3;

#[expect(clippy::large_enum_variant, reason = "the worker must not allocate")]
pub(super) enum Message {
    Stop(Registers),
    Fault { signal: i32, pc: u64 },
    SetUpFailed(Errno),
}

fn put(out: &mut impl Write, words: &[u64]) -> io::Result<()> {
    words.iter().try_for_each(|word| out.write_all(&word.to_le_bytes()))
}

fn get(input: &mut impl Read) -> io::Result<u64> {
    let mut bytes = [0; 8];
    input.read_exact(&mut bytes)?;
    Ok(u64::from_le_bytes(bytes))
}

/// Reports that memory has changed.
pub(super) fn send_change(out: &mut impl Write, address: u64, bytes: &[u8]) -> io::Result<()> {
    put(out, &[CHANGE, address, bytes.len() as u64])?;
    out.write_all(bytes)
}

pub(super) fn send(out: &mut impl Write, message: &Message) -> io::Result<()> {
    match message {
        Message::Stop(registers) => {
            put(out, &[STOP, registers.pc, registers.status])?;
            put(out, &registers.general[..Arch::HOST.registers()])
        }
        Message::Fault { signal, pc } => put(out, &[FAULT, *signal as u64, *pc]),
        Message::SetUpFailed(errno) => put(out, &[SET_UP_FAILED, *errno as u64]),
    }
}

/// Sends a sample's frames, after its stop and without delay.
pub(super) fn send_frames(out: &mut impl Write, frames: &[Frame]) -> io::Result<()> {
    put(out, &[frames.len() as u64])?;
    frames.iter().try_for_each(|frame| put(out, &[frame.pc, frame.sp]))?;
    out.flush()
}

pub(super) fn receive_frames(input: &mut impl Read) -> io::Result<Vec<Frame>> {
    (0..get(input)?).map(|_| Ok(Frame { pc: get(input)?, sp: get(input)? })).collect()
}

/// Applies changes to `mirror` up to the next message.
pub(super) fn receive(input: &mut impl Read, mirror: &mut Mirror<'_>) -> io::Result<Message> {
    loop {
        match get(input)? {
            CHANGE => {
                let (address, length) = (get(input)?, get(input)?);
                input.read_exact(
                    mirror.writable(address, length as usize).ok_or(io::ErrorKind::InvalidData)?,
                )?;
            }
            STOP => {
                let mut registers =
                    Registers { pc: get(input)?, status: get(input)?, ..Registers::default() };
                for value in &mut registers.general[..Arch::HOST.registers()] {
                    *value = get(input)?;
                }
                return Ok(Message::Stop(registers));
            }
            FAULT => return Ok(Message::Fault { signal: get(input)? as i32, pc: get(input)? }),
            SET_UP_FAILED => return Ok(Message::SetUpFailed(Errno::from_raw(get(input)? as i32))),
            _ => return Err(io::ErrorKind::InvalidData.into()),
        }
    }
}
