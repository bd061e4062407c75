//! Writes `.ARM.exidx` and `.ARM.extab`, as the Exception Handling ABI for the
//! Arm Architecture defines them (sections 6, 7 and 10).

use gimli::leb128::write::Leb128;

use crate::emit::Reg;

const CANNOT_UNWIND: u32 = 1;
const FINISH: u8 = 0xb0;

/// A function's frame in its body, which is all that an entry can describe.
#[derive(Clone, Debug)]
pub(crate) struct Body {
    /// The register that locates the saved ones, if it is not the stack pointer.
    pub base: Option<Reg>,
    /// From there to the lowest saved register.
    pub offset: i32,
    /// What one `push` saved.
    pub saved: Vec<Reg>,
}

impl Body {
    fn opcodes(&self) -> Vec<u8> {
        let mut opcodes: Vec<u8> = self.base.map(|base| 0x90 | base).into_iter().collect();
        match self.offset / 4 {
            0 => {}
            words @ ..0 => opcodes.push(0x40 | (-words - 1) as u8),
            words @ ..=64 => opcodes.push(words as u8 - 1),
            words @ ..=128 => opcodes.extend([0x3f, words as u8 - 65]),
            words => {
                opcodes.push(0xb2);
                opcodes.extend(Leb128::unsigned(words as u64 - 129).bytes());
            }
        }
        let mask: u16 = self.saved.iter().map(|reg| 1 << (reg - 4)).sum();
        opcodes.extend((0x8000 | mask).to_be_bytes().into_iter().filter(|_| mask != 0));
        opcodes
    }
}

/// An offset of 31 bits from `place` to `target`.
fn relative(place: u64, target: u64) -> u32 {
    target.wrapping_sub(place) as u32 & 0x7fff_ffff
}

/// The index, to be loaded at `address`, and the table, to be loaded at
/// `table_address`. A function without a body cannot be unwound.
pub(crate) fn write(functions: &[(u64, Option<&Body>)], address: u64, table_address: u64) -> [Vec<u8>; 2] {
    let (mut index, mut table) = (Vec::new(), Vec::new());
    for (&(start, body), entry) in functions.iter().zip((address..).step_by(8)) {
        let words = |mut bytes: Vec<u8>| {
            bytes.resize(bytes.len().next_multiple_of(4), FINISH);
            bytes.as_chunks().0.iter().map(|word| u32::from_be_bytes(*word)).collect::<Vec<_>>()
        };
        let content = match body.map(Body::opcodes) {
            None => CANNOT_UNWIND,
            Some(opcodes) if opcodes.len() <= 3 => words([vec![0x80], opcodes].concat())[0],
            Some(opcodes) => {
                let place = table_address + 4 * table.len() as u64;
                table.extend(words([vec![0x81, (opcodes.len() as u8 - 2).div_ceil(4)], opcodes].concat()));
                // No descriptors follow.
                table.push(0);
                relative(entry + 4, place)
            }
        };
        index.extend([relative(entry, start), content]);
    }
    [index, table].map(|words| words.into_iter().flat_map(u32::to_le_bytes).collect())
}
