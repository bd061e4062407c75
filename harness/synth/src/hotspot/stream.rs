//! HotSpot's compressed streams (`code/compressedStream.cpp`, `oops/method.cpp`).

use super::machine::Version;

/// Bytes below this end a number.
const LOW_BYTES: u32 = 192;
const LONG_PAIR: u8 = 0xff;

pub(super) struct Stream {
    pub bytes: Vec<u8>,
    /// From JDK 20, UNSIGNED5 never writes a zero byte.
    excluded: u32,
}

impl Stream {
    pub fn new(version: Version) -> Self {
        Self { bytes: Vec::new(), excluded: (version == Version::Jdk25).into() }
    }

    /// Appends `value` as UNSIGNED5.
    pub fn unsigned(&mut self, mut value: u32) {
        let low = LOW_BYTES - self.excluded;
        for _ in 0..4 {
            if value < low {
                break;
            }
            value -= low;
            self.bytes.push((LOW_BYTES + value % 64) as u8);
            value >>= 6;
        }
        self.bytes.push((value + self.excluded) as u8);
    }

    fn signed(&mut self, value: i32) {
        self.unsigned((value << 1 ^ value >> 31).cast_unsigned());
    }
}

/// The line number table for pairs of a bytecode index and a line.
pub(super) fn line_table(version: Version, pairs: impl Iterator<Item = (u32, u32)>) -> Vec<u8> {
    let (mut stream, mut last) = (Stream::new(version), (0, 0));
    for (bci, line) in pairs {
        match (bci.wrapping_sub(last.0), line.wrapping_sub(last.1)) {
            (_, 0) => continue,
            (bcis @ ..32, lines @ ..8) if (bcis, lines) != (31, 7) => {
                stream.bytes.push((bcis << 3 | lines) as u8)
            }
            (bcis, lines) => {
                stream.bytes.push(LONG_PAIR);
                stream.signed(bcis.cast_signed());
                stream.signed(lines.cast_signed());
            }
        }
        last = (bci, line);
    }
    stream.bytes.push(0);
    stream.bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_have_the_bytes_that_real_jvms_give_them() {
        let encoded = |version| {
            let mut stream = Stream::new(version);
            [0, 191, 1000].into_iter().for_each(|value| stream.unsigned(value));
            stream.bytes
        };
        assert_eq!(encoded(Version::Jdk17), [0x00, 0xbf, 0xe8, 0x0c]);
        assert_eq!(encoded(Version::Jdk25), [0x01, 0xc0, 0x01, 0xe9, 0x0d]);
    }

    #[test]
    fn a_line_that_goes_back_takes_a_long_pair() {
        let table = line_table(Version::Jdk17, [(0, 3), (2, 3), (4, 5), (6, 4)].into_iter());
        assert_eq!(table, [0x03, 0x22, 0xff, 4, 1, 0]);
    }
}
