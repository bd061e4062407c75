//! Lays the code out in images, and writes their tables.
//!
//! Formats are those of `runtime/vm/{image_snapshot,app_snapshot,reverse_pc_lookup_cache}.cc`.
//! The serialized heap is empty, and stack maps have no bits.

use std::ops::Range;

use framecheck_recording::{Arch, DartCache};

use super::Version;
use super::unit::{Piece, Region, Unit};
use crate::Role;
use crate::eh_frame::Description;
use crate::elf::Linker;
use crate::emit::{Assembled, Label, Masm, Op};
use crate::native;

/// The instructions of the VM isolate or of the program's.
pub(super) struct Image {
    name: &'static str,
    start: Label,
    end: Label,
    /// Indices of its pieces.
    pieces: Range<usize>,
}

/// `Snapshot::kFullAOT`.
const KIND: u64 = 3;
/// In 2018 a Code object has its tags, three entry points and its pool ahead of this field.
const INSTRUCTIONS_FIELD: u64 = 5;

/// `WriteStream::WriteUnsigned`.
fn write_unsigned(out: &mut Vec<u8>, mut value: u64) {
    while value > 127 {
        out.push((value % 128) as u8);
        value /= 128;
    }
    out.push(value as u8 + 128);
}

fn pad(out: &mut Vec<u8>, alignment: u32) {
    out.resize(out.len().next_multiple_of(alignment as usize), 0);
}

impl Unit<'_> {
    fn object_alignment(&self) -> u32 {
        if self.version == Version::Three { 64 } else { 16 }
    }

    /// The size of an Instructions object's header in 2018, which is also its alignment.
    fn header_size(&self) -> u32 {
        if self.m.arch == Arch::Arm { 16 } else { 32 }
    }

    /// Puts the pieces in address order, with headers and padding between.
    pub fn lay_out(&mut self) -> Vec<Image> {
        self.pieces.sort_by_key(|piece| piece.region);
        let first = |region| self.pieces.partition_point(|piece| piece.region < region);
        let (vm, isolate) = (first(Region::Vm), first(Region::IsolateStubs));
        let mut runs = Vec::from_iter(self.pieces[..vm].iter().map(|piece| piece.ops.clone()));
        let mut images = Vec::new();
        for (name, pieces) in [("Vm", vm..isolate), ("Isolate", isolate..self.pieces.len())] {
            if pieces.is_empty() {
                continue;
            }
            let ([start, end], alignment) =
                ([(); 2].map(|()| self.program.new_label()), self.object_alignment());
            let header = Op::Reserve(alignment + 5 * self.m.word as u32);
            let first_entry = Op::Align(if self.version == Version::Three { 32 } else { 4 });
            runs.push(self.run_of([Op::Align(alignment), Op::Label(start), header, first_entry]));
            for index in pieces.clone() {
                let abuts = index > pieces.start && self.pieces[index - 1].ends_in_call;
                runs.push(match self.version {
                    Version::Of2018 => {
                        self.run_of([Op::Align(self.header_size()), Op::Reserve(self.header_size())])
                    }
                    // On x86_64 a last call ends on a multiple of four one time in four. Here it
                    // always abuts, so that a case can count on it.
                    _ => self.run_of((!abuts).then_some(Op::Align(4))),
                });
                runs.push(self.pieces[index].ops.clone());
            }
            runs.push(self.run_of([Op::Align(alignment), Op::Label(end)]));
            images.push(Image { name, start, end, pieces });
        }
        self.program.arrange(runs);
        images
    }

    fn run_of(&mut self, ops: impl IntoIterator<Item = Op>) -> Range<usize> {
        let first = self.program.len();
        ops.into_iter().for_each(|op| self.emit(op));
        first..self.program.len()
    }

    /// From the first instruction of an image to its last.
    fn payload(&self, image: &Image, code: &Assembled) -> Range<u64> {
        let (first, last) = (&self.pieces[image.pieces.start], &self.pieces[image.pieces.end - 1]);
        code.address(first.frames.start)..code.address(last.frames.end)
    }

    /// Fills in each image's header, and x86_64's padding with `int3`.
    pub fn write_headers(&self, images: &[Image], code: &mut Assembled) {
        let offset = |address: u64| (address - self.case.bases.text) as usize;
        for note in code.notes.iter().filter(|note| note.role == Role::Padding && self.m.arch == Arch::X86_64)
        {
            let padding = &mut code.bytes[offset(note.address)..][..note.length as usize];
            padding.iter_mut().filter(|byte| **byte == 0).for_each(|byte| *byte = 0xcc);
        }
        for image in images {
            let (start, payload) = (code.address(image.start), self.payload(image, code));
            let alignment = u64::from(self.object_alignment());
            let header = self.bytes_of([code.address(image.end) - start, alignment]);
            let section = self.bytes_of([0, payload.end - payload.start, 0, start, 0]);
            for (address, bytes) in [(start, header), (start + alignment, section)] {
                code.bytes[offset(address)..][..bytes.len()].copy_from_slice(&bytes);
            }
        }
    }

    /// Dart's own unwind table: one rule for a whole image, as if every instruction had a frame.
    pub fn claim(&self, image: &Image) -> Description {
        let rows = native::record_rows(self.m.arch, self.m.fp).map(|row| (image.start, row));
        Description { start: image.start, end: image.end, rows: rows.into() }
    }

    pub fn write_tables(&self, images: &[Image], code: &Assembled, linker: &mut Linker) {
        let (mut data, address) = (Vec::new(), linker.next_address());
        for image in images {
            let symbol = |part| format!("_kDart{}Snapshot{part}", image.name);
            linker
                .variables
                .push((symbol("Instructions"), code.address(image.start)..code.address(image.end)));
            if self.version == Version::Of2018 {
                self.write_cache(image, code, linker);
            } else {
                let start = address + data.len() as u64;
                data.extend(self.snapshot_data(image, code));
                linker.variables.push((symbol("Data"), start..address + data.len() as u64));
            }
        }
        if !data.is_empty() {
            linker.add_section(".rodata", &data);
        }
    }

    /// A snapshot's header, and then its read-only image with the InstructionsTable.
    fn snapshot_data(&self, image: &Image, code: &Assembled) -> Vec<u8> {
        let (alignment, word) = (self.object_alignment(), self.m.arch.word());
        let target = ["x64", "arm64", "arm"][self.m.arch as usize];
        let mut heap = format!("{:032x}product {target} linux no-compressed-pointers\0", self.version as u8)
            .into_bytes();
        // Base objects, objects, clusters, entries that have a Code, and the table's offset.
        for number in [1000, 1000, 0, image.pieces.len() as u64, alignment.into()] {
            write_unsigned(&mut heap, number);
        }
        let mut out = vec![0xf5, 0xf5, 0xdc, 0xdc];
        out.extend([16 + heap.len() as u64, KIND].map(u64::to_le_bytes).as_flattened());
        out.extend(heap);
        pad(&mut out, alignment);

        let table = instructions_table(&self.pieces[image.pieces.clone()], code.address(image.start), code);
        // A OneByteString: tags, a hash that is among them in 64 bits, and a length as a Smi.
        let mut string = self.bytes_of([0, 2 * table.len() as u64]);
        string.resize(word + 8, 0);
        string.extend(table);
        pad(&mut string, alignment);
        out.extend(self.bytes_of([u64::from(alignment) + string.len() as u64, 0]));
        pad(&mut out, alignment);
        out.extend(string);
        out
    }

    /// What the VM of 2018 builds in its heap as it starts.
    fn write_cache(&self, image: &Image, code: &Assembled, linker: &mut Linker) {
        let (pieces, payload) = (&self.pieces[image.pieces.clone()], self.payload(image, code));
        let mut allocate = |bytes: Vec<u8>| {
            pad(&mut linker.data, 16);
            linker.data.extend(&bytes);
            self.case.bases.data + (linker.data.len() - bytes.len()) as u64
        };
        let tagged = |address: u64| address + 1;
        let codes = pieces.iter().map(|piece| {
            let entry = code.address(piece.frames.start);
            let instructions = tagged(entry - u64::from(self.header_size()));
            tagged(allocate(self.bytes_of([0, entry, entry, entry, 0, instructions])))
        });
        let (codes, length) = (Vec::from_iter(codes), pieces.len() as u64);
        let array = allocate(self.bytes_of([0, 0, 2 * length].into_iter().chain(codes)));
        let ends = pieces.iter().map(|piece| (code.address(piece.frames.end) - payload.start) as u32);
        let ends = allocate(ends.flat_map(u32::to_le_bytes).collect());
        let address = allocate(self.bytes_of([0, ends, length, payload.start, payload.end]));
        linker.dart_caches.push(DartCache {
            address,
            code_order_table: tagged(array),
            instructions_offset: (INSTRUCTIONS_FIELD * self.m.arch.word() as u64) as u16,
            header_size: self.header_size() as u16,
        });
    }
}

/// `UntaggedInstructionsTable::Data`, and the CompressedStackMaps after it.
fn instructions_table(pieces: &[Piece], base: u64, code: &Assembled) -> Vec<u8> {
    let (mut fields, mut maps) = (vec![0, pieces.len() as u32, 0, 0], Vec::new());
    for piece in pieces {
        let (mut previous, mut records) = (code.address(piece.frames.start), Vec::new());
        let map = if piece.safepoints.is_empty() { 0 } else { 16 + 8 * pieces.len() + maps.len() };
        fields.extend([(previous - base) as u32, map as u32]);
        for call in &piece.safepoints {
            let address = code.address(call.returns_to);
            // The distance from the last, and two counts of bits.
            for number in [address - std::mem::replace(&mut previous, address), 0, 0] {
                records.extend(gimli::leb128::write::Leb128::unsigned(number).bytes());
            }
        }
        if !records.is_empty() {
            maps.extend((records.len() as u32 * 4).to_le_bytes().into_iter().chain(records));
        }
    }
    fields.into_iter().flat_map(u32::to_le_bytes).chain(maps).collect()
}
