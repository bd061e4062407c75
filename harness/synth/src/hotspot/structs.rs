//! The layouts of HotSpot's C++ classes.
//!
//! 64-bit targets use those of the real x86_64 builds. For arm the same fields
//! are packed with 4-byte pointers, and the gaps between them are halved.

use super::machine::Machine;

const TABLE: &str = include_str!("vm_structs.txt");

pub(super) struct Field {
    pub owner: &'static str,
    pub name: &'static str,
    /// Empty if vmStructs does not check it.
    pub type_string: &'static str,
    /// `None` if it is static.
    pub offset: Option<u64>,
}

pub(super) struct Type {
    pub name: &'static str,
    /// Empty if it has none.
    pub superclass: &'static str,
    pub size: u64,
}

/// One version's rows.
pub(super) struct Structs {
    word: u64,
    pub fields: Vec<Field>,
    pub types: Vec<Type>,
    pub constants: Vec<(&'static str, i32)>,
    /// The fields of other versions.
    absent: Vec<(&'static str, &'static str)>,
}

impl Structs {
    pub fn new(machine: Machine) -> Self {
        let wide = Self::read(machine);
        if machine.word == 8 {
            return wide;
        }
        let mut narrow = Self { word: 4, ..Self::read(machine) };
        wide.types.iter().for_each(|class| _ = narrow.pack(&wide, class.name));
        narrow
    }

    fn read(machine: Machine) -> Self {
        let (fields, types, constants, absent) = Default::default();
        let mut structs = Self { word: 8, fields, types, constants, absent };
        for line in TABLE.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
            let columns: Vec<_> = line.split('|').map(str::trim).collect();
            let [row, name, detail, type_string, numbers] = columns[..] else { panic!("bad row: {line}") };
            let number = numbers.split(' ').nth(machine.version as usize).expect("a row has three numbers");
            match (row, number.parse::<i32>().ok()) {
                ("field", None) if number == "-" => structs.absent.push((name, detail)),
                ("field", offset) => {
                    let offset = offset.map(|offset| offset as u64);
                    structs.fields.push(Field { owner: name, name: detail, type_string, offset });
                }
                ("type", Some(size)) => {
                    structs.types.push(Type { name, superclass: detail, size: size as u64 })
                }
                (_, value) => structs.constants.extend(value.map(|value| (name, value))),
            }
        }
        structs
    }

    /// Lays `class` out again with this word size, and returns its size.
    fn pack(&mut self, wide: &Self, class: &str) -> Option<u64> {
        let index = wide.types.iter().position(|known| known.name == class)?;
        let Type { superclass, size, .. } = wide.types[index];
        let (mut end, mut wide_end) =
            self.pack(wide, superclass).map_or((0, 0), |end| (end, wide.size(superclass)));
        let mut fields: Vec<_> = (wide.fields.iter().enumerate())
            .filter_map(|(index, field)| Some((field.offset.filter(|_| field.owner == class)?, index)))
            .collect();
        fields.sort_unstable();
        for (offset, index) in fields {
            let type_string = wide.fields[index].type_string;
            self.pack(wide, type_string);
            let width = self.width(type_string);
            let place =
                (end + offset.saturating_sub(wide_end) / 2).next_multiple_of(width.clamp(1, self.word));
            self.fields[index].offset = Some(place);
            (end, wide_end) = (place + width, offset + wide.width(type_string));
        }
        if size > 1 {
            self.types[index].size = (end + size.saturating_sub(wide_end) / 2).next_multiple_of(self.word);
        }
        Some(self.types[index].size)
    }

    pub fn width(&self, type_string: &str) -> u64 {
        match type_string.trim_start_matches("volatile ") {
            "" => 0,
            "bool" | "signed char" | "unsigned char" | "CodeBlobKind" | "CompLevel" => 1,
            "u2" | "short" | "unsigned short" | "int16_t" => 2,
            "int" | "unsigned int" | "u4" | "uint32_t" | "Bytecodes::Code" | "AccessFlags" => 4,
            "address" | "oop" | "size_t" => self.word,
            pointer if pointer.ends_with('*') => self.word,
            class => self.size(class),
        }
    }

    pub fn size(&self, class: &str) -> u64 {
        self.types.iter().find(|known| known.name == class).unwrap_or_else(|| panic!("no type {class}")).size
    }

    /// The field `Owner::_name`, unless only other versions have it.
    pub fn field(&self, path: &str) -> Option<&Field> {
        let wanted = path.rsplit_once("::").unwrap_or_default();
        let field = self.fields.iter().find(|field| (field.owner, field.name) == wanted);
        assert!(field.is_some() || self.absent.contains(&wanted), "no version has {path}");
        field
    }

    /// The offset of a field that this version has.
    pub fn offset(&self, path: &str) -> i32 {
        self.field(path).and_then(|field| field.offset).unwrap_or_else(|| panic!("no offset of {path}"))
            as i32
    }
}
