//! Writes the vmStructs tables, and the variables through which libjvm.so
//! exports them (`runtime/vmStructs.{hpp,cpp}`).

use std::ops::Range;

use super::jvm::Jvm;

/// The members of an entry, in order: the name in their `...Offset` variable, and
/// their size, or 0 for a pointer's.
type Members = [(&'static str, u64)];

const STRUCT_ENTRY: &Members =
    &[("TypeName", 0), ("FieldName", 0), ("TypeString", 0), ("IsStatic", 4), ("Offset", 8), ("Address", 0)];
const TYPE_ENTRY: &Members = &[
    ("TypeName", 0),
    ("SuperclassName", 0),
    ("IsOopType", 4),
    ("IsIntegerType", 4),
    ("IsUnsigned", 4),
    ("Size", 8),
];
const INT_CONSTANT_ENTRY: &Members = &[("Name", 0), ("Value", 4)];

type Variable = (String, Range<u64>);

impl Jvm<'_> {
    /// Every static field must have been set.
    pub fn export_tables(&mut self) -> Vec<Variable> {
        let release = self.memory.string(self.m.version.pick(["25.472-b08", "17.0.15+6", "25.0.2+10"]));
        self.memory.set("Abstract_VM_Version", 0, &[("_s_vm_release", release)]);

        let (structs, statics) = (&self.memory.structs, &self.memory.statics);
        let fields = structs.fields.iter().map(|field| {
            let numbers = match field.offset {
                Some(offset) => vec![0, offset, 0],
                None => vec![1, 0, statics[&(field.owner, field.name)]],
            };
            (vec![field.owner, field.name, field.type_string], numbers)
        });
        let types = structs.types.iter().map(|it| (vec![it.name, it.superclass], vec![0, 0, 0, it.size]));
        let constants = structs.constants.iter().map(|(name, value)| (vec![*name], vec![*value as u64]));
        let tables: [(_, _, Vec<_>); 3] = [
            ("Struct", STRUCT_ENTRY, fields.collect()),
            ("Type", TYPE_ENTRY, types.collect()),
            ("IntConstant", INT_CONSTANT_ENTRY, constants.collect()),
        ];
        tables.iter().flat_map(|(name, members, rows)| self.export_table(name, members, rows)).collect()
    }

    /// Each row is its strings, then its numbers. An entry of zeros ends the table.
    fn export_table(
        &mut self,
        name: &str,
        members: &Members,
        rows: &[(Vec<&str>, Vec<u64>)],
    ) -> Vec<Variable> {
        let (word, mut end, mut places) = (self.m.word as u64, 0u64, Vec::new());
        for width in members.iter().map(|(_, width)| if *width == 0 { word } else { *width }) {
            places.push((end.next_multiple_of(width), width));
            end = end.next_multiple_of(width) + width;
        }
        let stride = end.next_multiple_of(places.iter().map(|(_, width)| *width).max().unwrap_or(1));
        let table = self.memory.allocate((rows.len() as u64 + 1) * stride);
        for ((strings, numbers), entry) in rows.iter().zip((table..).step_by(stride as usize)) {
            let pointer = |text: &&str| if text.is_empty() { 0 } else { self.memory.string(text) };
            let values: Vec<_> = strings.iter().map(pointer).chain(numbers.iter().copied()).collect();
            for (value, (offset, width)) in values.into_iter().zip(&places) {
                self.memory.put(entry + offset, *width, value);
            }
        }
        let offsets = members
            .iter()
            .zip(&places)
            .map(|((member, _), (offset, _))| (format!("Entry{member}Offset"), 8, *offset));
        let variables = [("s".into(), word, table), ("EntryArrayStride".into(), 8, stride)];
        let define = |(suffix, width, value): (String, u64, u64)| {
            let address = self.memory.add_bytes(&value.to_le_bytes()[..width as usize]);
            (format!("gHotSpotVM{name}{suffix}"), address..address + width)
        };
        variables.into_iter().chain(offsets).map(define).collect()
    }
}
