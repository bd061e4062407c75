//! The tables in which `libjvm.so` describes its own data structures
//! (`runtime/vmStructs.hpp`).

use alloc::collections::BTreeMap;
use alloc::format;
use alloc::string::String;

use framecheck_core::{Address, Arch, Error, Memory};
use framecheck_native::arch_of;
use object::{Object, ObjectSymbol};

use crate::continuation::{RETURN_BARRIER, RETURN_PC};
use crate::field::{Field, Locator, c_string, past};

const PREFIX: &str = "gHotSpotVM";
/// Real tables have about a thousand entries.
const MOST_ENTRIES: u64 = 50_000;

/// Why a JVM cannot be walked.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum AttachError {
    /// The library is damaged, or for an unsupported architecture.
    #[error(transparent)]
    File(#[from] framecheck_native::AttachError),
    /// The library is mapped, but has not filled in its tables. Try again later.
    #[error("the JVM has not set up its vmStructs tables yet")]
    NotReady,
    /// Something that the adapter needs is not exported.
    #[error("the JVM's vmStructs tables lack {0}")]
    Missing(String),
    /// A field has a type whose width the adapter does not know.
    #[error("the JVM's vmStructs tables give {0} the unknown type `{1}`")]
    UnknownType(String, String),
    /// The tables cannot be read.
    #[error("the JVM's vmStructs tables are damaged: {0}")]
    Damaged(#[from] Error),
}

/// The tables, by name. Fields are named as in `CodeBlob::_size`.
pub(crate) struct Tables {
    pub arch: Arch,
    /// The type's name, and the offset or static address.
    fields: BTreeMap<String, (String, u64)>,
    sizes: BTreeMap<String, u64>,
    constants: BTreeMap<String, u64>,
    /// The few variables that are found by their symbols.
    variables: BTreeMap<String, Address>,
}

/// The exported variables that lead to the tables.
struct Exports<'a> {
    arch: Arch,
    memory: &'a dyn Memory,
    symbols: BTreeMap<&'a str, Address>,
}

impl Exports<'_> {
    fn variable(&self, name: &str) -> Result<u64, AttachError> {
        let address =
            self.symbols.get(name).ok_or_else(|| AttachError::Missing(format!("{PREFIX}{name}")))?;
        Ok(self.memory.word(self.arch, *address)?)
    }

    /// A column of the entry of the table `kind` that is at `entry`.
    fn cell(&self, kind: &str, column: &str, entry: Address) -> Result<Address, AttachError> {
        Ok(past(entry, self.variable(&format!("{kind}Entry{column}Offset"))?)?)
    }

    fn text(&self, cell: Address) -> Result<String, AttachError> {
        Ok(match self.memory.word(self.arch, cell)? {
            0 => String::new(),
            text => String::from_utf8_lossy(c_string(self.memory, Address(text), &mut [0; 128])?).into(),
        })
    }

    /// A table's entries, by the name in the column `key`. A null one ends it.
    fn table<T>(
        &self,
        kind: &str,
        key: &str,
        row: impl Fn(String, Address) -> Result<(String, T), AttachError>,
    ) -> Result<BTreeMap<String, T>, AttachError> {
        let mut entry = Address(self.variable(&format!("{kind}s"))?);
        let (stride, mut rows) = (self.variable(&format!("{kind}EntryArrayStride"))?, BTreeMap::new());
        for _ in 0..MOST_ENTRIES {
            let name = self.text(self.cell(kind, key, entry)?)?;
            if name.is_empty() {
                return Ok(rows);
            }
            rows.extend([row(name, entry)?]);
            entry = past(entry, stride)?;
        }
        Err(Error::Metadata(entry).into())
    }

    fn field(&self, owner: &str, entry: Address) -> Result<(String, (String, u64)), AttachError> {
        let cell = |column| self.cell("Struct", column, entry);
        let is_static = self.memory.unsigned(cell("IsStatic")?, 4)? != 0;
        let place = self.memory.word(self.arch, cell(if is_static { "Address" } else { "Offset" })?)?;
        Ok((format!("{owner}::{}", self.text(cell("FieldName")?)?), (self.text(cell("TypeString")?)?, place)))
    }
}

impl Tables {
    /// Returns `None` if `file` is not HotSpot.
    pub fn read(file: &[u8], bias: u64, memory: &dyn Memory) -> Result<Option<Self>, AttachError> {
        let file = object::File::parse(file).map_err(framecheck_native::AttachError::Elf)?;
        let defined = file.dynamic_symbols().chain(file.symbols()).filter(|symbol| !symbol.is_undefined());
        let symbols: BTreeMap<_, _> = defined
            .filter_map(|symbol| {
                let name = symbol.name().ok()?;
                let name = name
                    .strip_prefix(PREFIX)
                    .or([RETURN_PC, RETURN_BARRIER].into_iter().find(|wanted| *wanted == name))?;
                Some((name, Address(symbol.address().wrapping_add(bias))))
            })
            .collect();
        if !symbols.contains_key("Structs") {
            return Ok(None);
        }
        let exports = Exports { arch: arch_of(&file)?, memory, symbols };
        let first =
            exports.variable("Structs").ok().and_then(|first| memory.word(exports.arch, Address(first)).ok());
        if first.is_none_or(|name| name == 0) {
            return Err(AttachError::NotReady);
        }
        let numbers = |kind, key, column| {
            exports.table(kind, key, |name, entry| {
                Ok((name, memory.unsigned(exports.cell(kind, column, entry)?, 4)?))
            })
        };
        Ok(Some(Self {
            arch: exports.arch,
            variables: exports.symbols.iter().map(|(name, address)| ((*name).into(), *address)).collect(),
            fields: exports.table("Struct", "TypeName", |owner, entry| exports.field(&owner, entry))?,
            sizes: numbers("Type", "TypeName", "Size")?,
            constants: numbers("IntConstant", "Name", "Value")?,
        }))
    }

    pub fn symbol(&self, name: &str) -> Option<Address> {
        self.variables.get(name).copied()
    }

    pub fn has(&self, name: &str) -> bool {
        self.fields.contains_key(name)
    }

    /// The offset of the first of `names` that this release has.
    pub fn offset(&self, names: &[&str]) -> Result<u64, AttachError> {
        first_of(&self.fields, names).map(|(_, (_, offset))| *offset)
    }

    /// The first of `names` that this release has, which is a number or a pointer.
    pub fn field(&self, names: &[&str]) -> Result<Field, AttachError> {
        let (name, (spelled, offset)) = first_of(&self.fields, names)?;
        let (size, signed) = match spelled.trim_start_matches("volatile ").trim_start_matches("const ") {
            pointer if pointer.contains('*') => (self.arch.abi().word, false),
            "address" | "size_t" | "intptr_t" => (self.arch.abi().word, false),
            "int" | "Bytecodes::Code" | "jint" | "int32_t" => (4, true),
            "u4" | "uint" | "uint32_t" | "unsigned int" => (4, false),
            "short" | "int16_t" => (2, true),
            "u2" | "uint16_t" | "unsigned short" => (2, false),
            // An enumeration's values are small, so its lowest byte is enough.
            "bool" | "u1" | "CompLevel" => (1, false),
            _ => return Err(AttachError::UnknownType(name.into(), spelled.clone())),
        };
        Ok(Field { offset: *offset, size, signed })
    }

    /// As [`Tables::field`], where a pointer is an address and a number is an offset.
    pub fn locator(&self, names: &[&str]) -> Result<Locator, AttachError> {
        let (field, (_, (spelled, _))) = (self.field(names)?, first_of(&self.fields, names)?);
        Ok(if spelled == "address" { Locator::Pointer(field) } else { Locator::Offset(field) })
    }

    pub fn size(&self, name: &str) -> Result<u64, AttachError> {
        self.sizes.get(name).copied().ok_or_else(|| AttachError::Missing(format!("the size of {name}")))
    }

    pub fn constant(&self, names: &[&str]) -> Result<u64, AttachError> {
        first_of(&self.constants, names).map(|(_, value)| *value)
    }
}

fn first_of<'a, T>(
    table: &'a BTreeMap<String, T>,
    names: &[&'a str],
) -> Result<(&'a str, &'a T), AttachError> {
    let found = names.iter().find_map(|name| Some((*name, table.get(*name)?)));
    found.ok_or_else(|| AttachError::Missing(names.join(" or ")))
}
