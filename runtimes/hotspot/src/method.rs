//! A Java method's names and line numbers (`oops/method.hpp`, `oops/constMethod.hpp`).

use core::ops::Range;

use framecheck_core::{Address, Error, Memory};

use crate::HotSpot;
use crate::field::{Field, c_string, past};
use crate::tables::{AttachError, Tables};

/// In a line number table: the end, and a pair too large for one byte.
const END: u64 = 0;
const ESCAPE: u64 = 0xff;
/// A class file's table has no more entries than this.
const MOST_LINES: u32 = 65_535;

/// A string in the target. Java's names are in the class file's modified UTF-8.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Text {
    start: Address,
    /// `None` if a zero byte ends it.
    length: Option<u16>,
}

impl Text {
    pub(crate) fn terminated(start: Address) -> Self {
        Self { start, length: None }
    }

    /// Reads as much of it as fits `buffer`. No Java name exceeds 65,535 bytes.
    ///
    /// # Errors
    /// Fails if it is unreadable.
    pub fn read<'a>(self, memory: &dyn Memory, buffer: &'a mut [u8]) -> Result<&'a [u8], Error> {
        let Some(length) = self.length else { return c_string(memory, self.start, buffer) };
        let length = buffer.len().min(length.into());
        memory.read(self.start, &mut buffer[..length])?;
        Ok(&buffer[..length])
    }
}

/// The names of a Java method.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Method {
    /// Its class, as in `java/lang/String`.
    pub class: Text,
    /// Its own name.
    pub name: Text,
    /// Its descriptor, as in `(I)C`.
    pub signature: Text,
    /// Its source file, if the class file names one.
    pub file: Option<Text>,
}

#[derive(Clone)]
pub(crate) struct Methods {
    const_method: Field,
    const_method_size: u64,
    constants: Field,
    flags: Field,
    has_lines: u64,
    code_size: Field,
    name_index: Field,
    signature_index: Field,
    pool_size: u64,
    pool_holder: Field,
    /// In the constant pool from JDK 15, and before that in the class.
    file_index: [Option<Field>; 2],
    class_pool: Option<Field>,
    class_name: Field,
    symbol_length: Field,
    symbol_body: u64,
}

impl Methods {
    pub fn new(tables: &Tables) -> Result<Self, AttachError> {
        Ok(Self {
            const_method: tables.field(&["Method::_constMethod"])?,
            const_method_size: tables.size("ConstMethod")?,
            constants: tables.field(&["ConstMethod::_constants"])?,
            flags: tables.field(&["ConstMethod::_flags", "ConstMethod::_flags._flags"])?,
            has_lines: tables.constant(&[
                "ConstMethod::_has_linenumber_table",
                "ConstMethodFlags::_misc_has_linenumber_table",
            ])?,
            code_size: tables.field(&["ConstMethod::_code_size"])?,
            name_index: tables.field(&["ConstMethod::_name_index"])?,
            signature_index: tables.field(&["ConstMethod::_signature_index"])?,
            pool_size: tables.size("ConstantPool")?,
            pool_holder: tables.field(&["ConstantPool::_pool_holder"])?,
            file_index: ["ConstantPool::_source_file_name_index", "InstanceKlass::_source_file_name_index"]
                .map(|name| tables.field(&[name]).ok()),
            class_pool: tables.field(&["InstanceKlass::_constants"]).ok(),
            class_name: tables.field(&["Klass::_name"])?,
            symbol_length: tables.field(&["Symbol::_length"])?,
            symbol_body: tables.offset(&["Symbol::_body"])?,
        })
    }

    /// The addresses of a method's bytecodes.
    pub fn bytecodes(&self, memory: &dyn Memory, method: Address) -> Result<Range<Address>, Error> {
        let constant = self.const_method.pointer(memory, method)?;
        let start = past(constant, self.const_method_size)?;
        Ok(start..past(start, self.code_size.count(memory, constant)?)?)
    }

    fn symbol(&self, memory: &dyn Memory, symbol: Address) -> Result<Text, Error> {
        let length =
            self.symbol_length.count(memory, symbol)?.try_into().map_err(|_| Error::Metadata(symbol))?;
        Ok(Text { start: past(symbol, self.symbol_body)?, length: Some(length) })
    }
}

impl HotSpot {
    /// The names of the method whose [`Scope::function`](framecheck_core::Scope) is
    /// `function`. They can be read for as long as its class is loaded.
    ///
    /// # Errors
    /// Fails if its metadata is unreadable.
    pub fn method(&self, memory: &dyn Memory, function: u64) -> Result<Method, Error> {
        let (methods, abi) = (&self.methods, self.port.java);
        let constant = methods.const_method.pointer(memory, Address(function))?;
        let pool = methods.constants.pointer(memory, constant)?;
        let entry = |pool, index: u64| {
            let offset = index.saturating_mul(abi.word.into());
            methods.symbol(
                memory,
                Address(memory.word(abi.arch, past(past(pool, methods.pool_size)?, offset)?)?),
            )
        };
        let holder = methods.pool_holder.pointer(memory, pool)?;
        // A method handle's linker has a pool of its own, with nothing but its names.
        let class_pool = methods.class_pool.map_or(Ok(pool), |field| field.pointer(memory, holder))?;
        let file = methods
            .file_index
            .into_iter()
            .zip([class_pool, holder])
            .find_map(|(index, owner)| Some(index?.count(memory, owner)));
        Ok(Method {
            class: methods.symbol(memory, methods.class_name.pointer(memory, holder)?)?,
            name: entry(pool, methods.name_index.count(memory, constant)?)?,
            signature: entry(pool, methods.signature_index.count(memory, constant)?)?,
            file: file
                .transpose()?
                .filter(|index| *index != 0)
                .map(|index| entry(class_pool, index))
                .transpose()?,
        })
    }

    /// The source line of the bytecode at `index`, or `None` if the class has no
    /// line numbers. The index -1 of a method's entry counts as its first bytecode.
    ///
    /// # Errors
    /// Fails if the table is unreadable or malformed.
    pub fn line(&self, memory: &dyn Memory, function: u64, index: i64) -> Result<Option<u32>, Error> {
        let (methods, method, index) = (&self.methods, Address(function), index.max(0));
        if methods.flags.count(memory, methods.const_method.pointer(memory, method)?)? & methods.has_lines
            == 0
        {
            return Ok(None);
        }
        let mut table = self.stream(memory, methods.bytecodes(memory, method)?.end);
        // Entries need not be in order. The first exact match wins, else the last nearest.
        let (mut start, mut line, mut best) = (0, 0, None);
        for _ in 0..=MOST_LINES {
            let (further, lower) = match table.byte()? {
                END => return Ok(best.and_then(|(_, line)| u32::try_from(line).ok())),
                ESCAPE => (table.signed()?, table.signed()?),
                pair => ((pair >> 3).cast_signed(), (pair & 7).cast_signed()),
            };
            (start, line) = (start + further, line + lower);
            if start <= index && best.is_none_or(|(nearest, _)| nearest <= start && nearest < index) {
                best = Some((start, line));
            }
        }
        Err(Error::Metadata(method))
    }
}
