//! The client side of GDB's remote serial protocol, as far as QEMU needs it.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;

pub(super) struct Remote(BufReader<UnixStream>);

impl Remote {
    pub fn new(stream: UnixStream) -> Self {
        Self(BufReader::new(stream))
    }

    pub fn send(&mut self, packet: &str) -> io::Result<()> {
        let checksum = packet.bytes().fold(0, u8::wrapping_add);
        self.0.get_mut().write_all(format!("${packet}#{checksum:02x}").as_bytes())
    }

    /// The next packet. A Unix socket loses nothing, so its checksum is ignored.
    pub fn receive(&mut self) -> io::Result<Vec<u8>> {
        let mut escaped = Vec::new();
        self.0.skip_until(b'$')?;
        self.0.read_until(b'#', &mut escaped)?;
        self.0.read_exact(&mut [0; 2])?;
        // QEMU waits for this. After its last packet it may be gone already.
        let _ = self.0.get_mut().write_all(b"+");
        escaped.pop();
        let mut bytes = escaped.into_iter();
        Ok(std::iter::from_fn(|| {
            bytes.next().and_then(|byte| if byte == b'}' { Some(bytes.next()? ^ 0x20) } else { Some(byte) })
        })
        .collect())
    }

    /// Whether a packet has begun to arrive within `time`.
    pub fn has_packet(&mut self, time: std::time::Duration) -> io::Result<bool> {
        self.0.get_ref().set_read_timeout(Some(time))?;
        let found = loop {
            match self.0.fill_buf() {
                Ok([b'+', ..]) => self.0.consume(1),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break Ok(false),
                other => break other.map(|_| true),
            }
        };
        self.0.get_ref().set_read_timeout(None).and(found)
    }

    pub fn ask(&mut self, packet: &str) -> io::Result<Vec<u8>> {
        self.send(packet)?;
        self.receive()
    }

    /// Asks for something whose answer is bytes in hexadecimal.
    pub fn ask_bytes(&mut self, packet: &str) -> io::Result<Vec<u8>> {
        let reply = self.ask(packet)?;
        hex::decode(&reply).map_err(|_| refusal(packet, &reply))
    }

    /// Gives an order whose answer is `OK`.
    pub fn order(&mut self, packet: &str) -> io::Result<()> {
        let reply = self.ask(packet)?;
        if reply == b"OK" { Ok(()) } else { Err(refusal(packet, &reply)) }
    }
}

pub(super) fn second_thread() -> io::Error {
    io::Error::other("a second thread has stopped, and QEMU's stub can serve only one; try again")
}

pub(super) fn refusal(packet: &str, reply: &[u8]) -> io::Error {
    if reply.starts_with(b"T") {
        return second_thread();
    }
    io::Error::other(format!("QEMU answered `{packet:.24}` with `{}`", reply.escape_ascii()))
}
