//! HotSpot's compressed streams of numbers (`code/compressedStream.hpp`).

use framecheck_core::{Address, Error, Memory};

use crate::field::past;

/// A byte below this is a number's last.
const FIRST_HIGH: u64 = 192;
const LONGEST: u32 = 5;

pub(crate) struct Stream<'a> {
    pub memory: &'a dyn Memory,
    pub at: Address,
    /// From JDK 20 no byte of a number is zero, so each is one more than its digit.
    pub excluded: u64,
}

impl Stream<'_> {
    pub fn byte(&mut self) -> Result<u64, Error> {
        let byte = self.memory.unsigned(self.at, 1)?;
        self.at = past(self.at, 1)?;
        Ok(byte)
    }

    /// A number in the UNSIGNED5 form.
    pub fn unsigned(&mut self) -> Result<u32, Error> {
        let mut sum = 0;
        for index in 0..LONGEST {
            let byte = self.byte()?;
            sum += byte.checked_sub(self.excluded).ok_or(Error::Metadata(self.at))? << (6 * index);
            if byte < FIRST_HIGH {
                break;
            }
        }
        sum.try_into().map_err(|_| Error::Metadata(self.at))
    }

    /// The same, with the sign in the lowest bit.
    pub fn signed(&mut self) -> Result<i64, Error> {
        let number = i64::from(self.unsigned()?);
        Ok((number >> 1) ^ -(number & 1))
    }
}

#[cfg(test)]
mod tests {
    use framecheck_core::Region;

    use super::*;

    fn read(bytes: &[u8], excluded: u64) -> Result<u32, Error> {
        Stream { memory: &Region { start: Address(0), bytes }, at: Address(0), excluded }.unsigned()
    }

    #[test]
    fn both_forms_decode_what_real_jvms_wrote() {
        assert_eq!([read(&[0xbf], 0), read(&[0xc0, 0x01], 1)], [Ok(191); 2]);
        assert_eq!([read(&[0xe8, 0x0c], 0), read(&[0xe9, 0x0d], 1)], [Ok(1000); 2]);
    }

    #[test]
    fn an_excluded_byte_or_a_number_past_32_bits_is_malformed() {
        assert!(matches!(
            [read(&[0], 1), read(&[0xff; 5], 0)],
            [Err(Error::Metadata(_)), Err(Error::Metadata(_))]
        ));
    }
}
