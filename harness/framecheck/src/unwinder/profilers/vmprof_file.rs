//! The samples in a vmprof profile that is still being written (`rvmprof/src/shared/vmprof.h`).
//!
//! Five words open a profile. Records follow with no padding, each after a marker byte. Another
//! profile may follow the trailer.

const OPENING: u8 = 0;
const SAMPLE: u8 = 1;
const NAME: u8 = 2;
const TRAILER: u8 = 3;
const HEADER: u8 = 5;
const START: u8 = 6;
const META: u8 = 7;

const WORD: usize = 8;
/// Seconds, microseconds and a time zone.
const TIME: usize = 24;
/// The tags of a sample's interpreted and jitted functions (`vmprof_stack.h`).
const FUNCTION_TAGS: [u64; 2] = [1, 3];
/// vmprof's buffer has room for 1,019 words, and it starts no JIT frame in the last three.
const FULL: usize = 1017;

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Sample {
    /// Their ids, newest first.
    pub functions: Vec<u64>,
    /// Older functions may have been left out for want of room.
    pub is_full: bool,
}

#[derive(Default)]
pub(super) struct Records {
    /// The start of a record.
    unread: Vec<u8>,
    /// A header has been read, and its trailer has not.
    pub is_open: bool,
}

fn word(bytes: &mut &[u8]) -> Option<u64> {
    bytes.split_off(..WORD)?.try_into().ok().map(u64::from_le_bytes)
}

/// A count, then that many items of `size` bytes.
fn counted<'a>(bytes: &mut &'a [u8], size: usize) -> Option<&'a [u8]> {
    let count = usize::try_from(word(bytes)?).ok()?;
    bytes.split_off(..count.checked_mul(size)?)
}

/// A count of hits, pairs of a tag and a value, and the thread.
fn sample(bytes: &mut &[u8]) -> Option<Sample> {
    let (_, mut stack, _) = (word(bytes)?, counted(bytes, WORD)?, word(bytes)?);
    let is_full = stack.len() >= FULL * WORD;
    let pairs = std::iter::from_fn(|| word(&mut stack).zip(word(&mut stack)));
    let functions = pairs.filter(|(tag, _)| FUNCTION_TAGS.contains(tag)).map(|(_, id)| id).collect();
    Some(Sample { functions, is_full })
}

impl Records {
    /// Takes what the file has grown by, and returns the last sample in that. It fails with a
    /// marker that is unknown.
    pub fn read(&mut self, more: &[u8]) -> Result<Option<Sample>, u8> {
        self.unread.extend(more);
        let (mut rest, mut last) = (&self.unread[..], None);
        while let Some((&marker, mut body)) = rest.split_first() {
            let is_whole = match marker {
                OPENING => body.split_off(..5 * WORD - 1).is_some(),
                SAMPLE => sample(&mut body).map(|sample| last = Some(sample)).is_some(),
                NAME => word(&mut body).and_then(|_| counted(&mut body, 1)).is_some(),
                // Two bytes of version, the flags, then the interpreter's name.
                HEADER => body.get(3).and_then(|&length| body.split_off(..4 + usize::from(length))).is_some(),
                META => counted(&mut body, 1).and_then(|_| counted(&mut body, 1)).is_some(),
                START | TRAILER => body.split_off(..TIME).is_some(),
                unknown => return Err(unknown),
            };
            self.is_open = marker != TRAILER;
            if !is_whole {
                break;
            }
            rest = body;
        }
        self.unread = rest.to_vec();
        Ok(last)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(stack: &[u64]) -> Vec<u8> {
        let words = [&[1, stack.len() as u64], stack, &[0]].concat();
        [SAMPLE].into_iter().chain(words.into_iter().flat_map(u64::to_le_bytes)).collect()
    }

    #[test]
    fn a_sample_that_comes_in_parts_gives_its_functions_once_it_is_whole() {
        let (bytes, mut records) = (record(&[7, 0x401, 6, 0x7000, 3, 12, 3, 8, 1, 8]), Records::default());
        assert_eq!(records.read(&bytes[..30]), Ok(None));
        assert_eq!(
            records.read(&bytes[30..]),
            Ok(Some(Sample { functions: vec![12, 8, 8], is_full: false }))
        );
        assert_eq!(records.read(&[]), Ok(None));
        assert_eq!(records.read(&[9]), Err(9));
    }

    #[test]
    fn a_sample_that_fills_the_buffer_says_so() {
        let is_full =
            |depth| Records::default().read(&record(&[1, 4].repeat(depth))).unwrap().unwrap().is_full;
        assert_eq!([is_full(508), is_full(509)], [false, true]);
    }
}
