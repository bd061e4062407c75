//! MessagePack values, one after another.

use std::io::{self, BufRead, BufReader, Read, Take};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::format::LARGEST_MESSAGE;
use super::{Member, Spool, damaged, require};

/// The compressor is slow to take a few bytes at a time.
const BATCH: usize = 64 << 10;
/// No message nests deeper, even with fields that a later release may add.
const DEEPEST: usize = 32;

/// Messages on their way into a member.
pub struct Outgoing {
    spool: Spool,
    batch: Vec<u8>,
}

impl Outgoing {
    /// Starts `member` of the run with this number.
    ///
    /// # Errors
    /// Fails if there can be no temporary file.
    pub fn new(run: usize, member: Member) -> io::Result<Self> {
        let mut spool = Spool::new()?;
        spool.start(run, member)?;
        Ok(Self { spool, batch: Vec::new() })
    }

    /// Appends `message`.
    ///
    /// # Errors
    /// Fails if it is too large to be read back, or cannot be written.
    pub fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        let start = self.batch.len();
        rmp_serde::encode::write_named(&mut self.batch, message).map_err(io::Error::other)?;
        if (self.batch.len() - start) as u64 > LARGEST_MESSAGE {
            return Err(io::Error::other(format!("a message takes more than {} MiB", LARGEST_MESSAGE >> 20)));
        }
        if self.batch.len() >= BATCH {
            self.spool.write_all(&self.batch)?;
            self.batch.clear();
        }
        Ok(())
    }

    /// Ends the member.
    ///
    /// # Errors
    /// Fails if it cannot be written.
    pub fn finish(mut self) -> io::Result<Spool> {
        self.spool.write_all(&self.batch).map(|()| self.spool)
    }
}

/// The messages of a member.
pub struct Incoming<'a>(Take<BufReader<Box<dyn Read + 'a>>>);

impl<'a> Incoming<'a> {
    pub(super) fn new(member: impl Read + 'a) -> Self {
        Self(BufReader::with_capacity(BATCH, Box::new(member) as _).take(0))
    }

    /// The next one.
    ///
    /// # Errors
    /// Fails if there is none, or if it is no `T`.
    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        require(!self.has_ended()?, "a run has fewer stops than its manifest says")?;
        self.0.set_limit(LARGEST_MESSAGE);
        let mut decoder = rmp_serde::Deserializer::new(&mut self.0);
        decoder.set_max_depth(DEEPEST);
        T::deserialize(&mut decoder).map_err(|error| {
            damaged(format_args!("a message is malformed, cut short or too long ({error:.200})"))
        })
    }

    /// Checks that all have been received.
    ///
    /// # Errors
    /// Fails if there is another.
    pub fn finish(&mut self) -> io::Result<()> {
        require(self.has_ended()?, "a run has more stops than its manifest says")
    }

    fn has_ended(&mut self) -> io::Result<bool> {
        Ok(self.0.get_mut().fill_buf().map_err(damaged)?.is_empty())
    }
}
