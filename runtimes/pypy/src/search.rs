//! Finds a structure in a stripped library's data, by what it holds.

use core::ops::Range;

use framecheck_core::{Address, Memory};

use crate::port::Port;

/// Bytes in one read.
const CHUNK: usize = 1024;

/// What `search` finds, if it finds the same again.
///
/// A search takes a failed read for a sign of junk, and goes on to the next best. Its result is
/// kept for good, so one read that fails or is torn must not decide it.
pub(crate) fn confirmed<T: PartialEq>(search: impl Fn() -> Option<T>) -> Option<T> {
    search().filter(|found| search().as_ref() == Some(found))
}

/// The highest word in `data` for which `test` gives something. It gets that word's address,
/// and the three words from there on.
///
/// The C sources of PyPy are linked after its prebuilt heap, so their variables come last.
pub(crate) fn from_the_end<T>(
    port: Port,
    memory: &dyn Memory,
    data: &Range<Address>,
    mut test: impl FnMut(Address, [u64; 3]) -> Option<T>,
) -> Option<T> {
    let (first, mut end) =
        (data.start.0.checked_next_multiple_of(port.word())?, data.end.0 - data.end.0 % port.word());
    let (mut buffer, mut window) = ([0; CHUNK], [0; 3]);
    while end > first {
        let start = first.max((end - 1) / CHUNK as u64 * CHUNK as u64);
        let bytes = &mut buffer[..(end - start) as usize];
        memory.read(Address(start), bytes).ok()?;
        for word in bytes.rchunks_exact(port.abi.word.into()).flat_map(|word| port.words_in(word)) {
            (end, window) = (end - port.word(), [word, window[0], window[1]]);
            if let found @ Some(_) = test(Address(end), window) {
                return found;
            }
        }
    }
    None
}
