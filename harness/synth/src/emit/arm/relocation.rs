//! arm's branch offsets, as relocations for dynasmrt's assembler.

use dynasmrt::relocations::{ImpossibleRelocation, Relocation, RelocationKind, RelocationSize};

/// The offset field of a branch. Values count from the instruction's own start.
#[derive(Clone, Copy, Debug)]
pub(in crate::emit) enum Branch {
    /// A32 `b` and `bl`.
    A32,
    /// A32 `blx`, which can reach a halfword.
    A32Exchange,
    /// Thumb `b.w`, `bl` and `blx`.
    Thumb,
    /// Thumb `b<cond>.w`.
    ThumbConditional,
}

impl Branch {
    /// The bits to add to the instruction, whose first halfword is the high one
    /// in Thumb.
    fn field(self, distance: isize) -> Option<u32> {
        let (ahead, width) = match self {
            Self::A32 | Self::A32Exchange => (8, 26),
            Self::Thumb => (4, 25),
            Self::ThumbConditional => (4, 21),
        };
        let offset =
            i32::try_from(distance - ahead).ok().filter(|offset| matches!(offset >> (width - 1), -1 | 0))?;
        let part = |low: u32, count: u32| offset.cast_unsigned() >> low & ((1 << count) - 1);
        let sign = part(31, 1);
        Some(match self {
            Self::A32 => part(2, 24),
            Self::A32Exchange => part(1, 1) << 24 | part(2, 24),
            Self::Thumb => {
                sign << 26
                    | part(12, 10) << 16
                    | (1 ^ sign ^ part(23, 1)) << 13
                    | (1 ^ sign ^ part(22, 1)) << 11
                    | part(1, 11)
            }
            Self::ThumbConditional => {
                sign << 26 | part(12, 6) << 16 | part(18, 1) << 13 | part(19, 1) << 11 | part(1, 11)
            }
        })
    }
}

/// Only the part that `VecAssembler` calls for an explicit relocation is of use.
/// The rest serves the `dynasm!` macro and buffers that move.
impl Relocation for Branch {
    fn from_encoding(_: u8) -> Self {
        unreachable!("dynasm has no arm back end")
    }

    fn from_size(_: RelocationKind, _: RelocationSize) -> Self {
        unreachable!("literals are written with their values")
    }

    fn size(&self) -> usize {
        4
    }

    fn write_value(&self, buffer: &mut [u8], value: isize) -> Result<(), ImpossibleRelocation> {
        let field = self.field(value).ok_or(ImpossibleRelocation {})?;
        let field = if matches!(self, Self::A32 | Self::A32Exchange) { field } else { field.rotate_left(16) };
        buffer.iter_mut().zip(field.to_le_bytes()).for_each(|(byte, bits)| *byte |= bits);
        Ok(())
    }

    fn read_value(&self, _: &[u8]) -> isize {
        unreachable!("relative branches are never adjusted")
    }

    fn kind(&self) -> RelocationKind {
        RelocationKind::Relative
    }

    fn page_size() -> usize {
        4096
    }
}
