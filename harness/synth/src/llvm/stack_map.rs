//! Encodes a `.llvm_stackmaps` section, version 3, as
//! `llvm/lib/CodeGen/StackMaps.cpp` does in LLVM 19.

use std::collections::HashMap;

use super::lower::Compiled;
use super::safepoints::{Location, Record};
use crate::emit::Assembled;

/// Constants outside 32 bits, each once, in the order of first use.
#[derive(Default)]
struct Pool {
    bytes: Vec<u8>,
    indices: HashMap<i64, i32>,
}

impl Pool {
    fn index(&mut self, constant: i64) -> i32 {
        *self.indices.entry(constant).or_insert_with(|| {
            self.bytes.extend(constant.to_le_bytes());
            (self.bytes.len() / 8 - 1) as i32
        })
    }
}

/// The section, or `None` if no function has a record.
pub(super) fn write(functions: &[Compiled], code: &Assembled) -> Option<Vec<u8>> {
    let (mut table, mut pool, mut records) = (Vec::new(), Pool::default(), Vec::new());
    let (mut function_count, mut record_count) = (0, 0);
    for function in functions.iter().filter(|function| !function.records.is_empty()) {
        let start = code.address(function.frames.start);
        for field in [start, function.stack_size.map_or(u64::MAX, u64::from), function.records.len() as u64] {
            table.extend(field.to_le_bytes());
        }
        for record in &function.records {
            write_record(
                &mut records,
                &mut pool,
                record,
                (code.address(record.at) - start) as u32,
                function.word,
            );
        }
        function_count += 1;
        record_count += function.records.len() as u32;
    }
    let header = [3, function_count, pool.indices.len() as u32, record_count].map(u32::to_le_bytes);
    (function_count > 0).then(|| [header.as_flattened(), &table, &pool.bytes, &records].concat())
}

fn write_record(out: &mut Vec<u8>, pool: &mut Pool, record: &Record, offset: u32, word: u8) {
    let count =
        |out: &mut Vec<u8>, count: usize| out.extend([0, count as u16].map(u16::to_le_bytes).as_flattened());
    let align = |out: &mut Vec<u8>| out.resize(out.len().next_multiple_of(8), 0);
    out.extend(record.id.to_le_bytes());
    out.extend(offset.to_le_bytes());
    count(out, record.locations.len());
    for location in &record.locations {
        let (kind, size, reg, value) = match *location {
            Location::Register(reg) => (1, word, reg, 0),
            Location::Direct(reg, offset) => (2, word, reg, offset),
            Location::Indirect(reg, offset) => (3, word, reg, offset),
            Location::Constant(value) => {
                i32::try_from(value).map_or_else(|_| (5, 8, 0, pool.index(value)), |small| (4, 8, 0, small))
            }
        };
        out.extend([kind, 0, size, 0, reg, 0, 0, 0]);
        out.extend(value.to_le_bytes());
    }
    align(out);
    count(out, record.live_outs.len());
    for reg in &record.live_outs {
        out.extend([*reg, 0, 0, word]);
    }
    align(out);
}
