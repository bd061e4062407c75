//! The image's memory while it is being filled in.

use std::collections::HashMap;

use super::structs::Structs;
use crate::elf::Bases;
use crate::emit::{Assembled, Label};

/// A word whose value may be known only once the code is assembled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Word {
    Number(u64),
    Code(Label),
}

impl From<i32> for Word {
    fn from(number: i32) -> Self {
        Self::Number(i64::from(number).cast_unsigned())
    }
}

pub(super) struct Memory {
    pub structs: Structs,
    word: u64,
    bases: Bases,
    pub data: Vec<u8>,
    /// Empty until [`Memory::attach`].
    pub text: Vec<u8>,
    /// The addresses of the static fields.
    pub statics: HashMap<(&'static str, &'static str), u64>,
    strings: HashMap<String, u64>,
    pending: Vec<(u64, Label)>,
}

impl Memory {
    pub fn new(structs: Structs, word: u64, bases: Bases) -> Self {
        let (data, text, statics, strings, pending) = Default::default();
        Self { structs, word, bases, data, text, statics, strings, pending }
    }

    /// Zeroed data, aligned for any field.
    pub fn allocate(&mut self, bytes: u64) -> u64 {
        let offset = self.data.len().next_multiple_of(8);
        self.data.resize(offset + bytes as usize, 0);
        self.bases.data + offset as u64
    }

    /// An instance of `class`, with `extra` bytes after it.
    pub fn instance(&mut self, class: &str, extra: usize) -> u64 {
        self.allocate(self.structs.size(class) + extra as u64)
    }

    pub fn add_bytes(&mut self, bytes: &[u8]) -> u64 {
        let address = self.allocate(bytes.len() as u64);
        self.write(address, bytes);
        address
    }

    pub fn add_words(&mut self, words: &[Word]) -> u64 {
        let address = self.allocate(words.len() as u64 * self.word);
        (0..).zip(words).for_each(|(index, word)| self.put_word(address + index * self.word, *word));
        address
    }

    /// A C string.
    pub fn string(&mut self, text: &str) -> u64 {
        if let Some(address) = self.strings.get(text) {
            return *address;
        }
        let address = self.add_bytes(&[text.as_bytes(), &[0]].concat());
        self.strings.insert(text.into(), address);
        address
    }

    pub fn write(&mut self, address: u64, bytes: &[u8]) {
        let (segment, start) = if address >= self.bases.data {
            (&mut self.data, self.bases.data)
        } else {
            (&mut self.text, self.bases.text)
        };
        segment[(address - start) as usize..][..bytes.len()].copy_from_slice(bytes);
    }

    pub fn put(&mut self, address: u64, width: u64, value: u64) {
        self.write(address, &value.to_le_bytes()[..width as usize]);
    }

    pub fn put_word(&mut self, address: u64, word: Word) {
        match word {
            Word::Number(value) => self.put(address, self.word, value),
            Word::Code(label) => self.pending.push((address, label)),
        }
    }

    /// The address of a field of `object`, which this version must have.
    pub fn address_of(&self, object: u64, path: &str) -> u64 {
        object + self.structs.offset(path) as u64
    }

    /// Sets those of the `class`'s fields that this version has. `object` is of
    /// no account to a static one.
    pub fn set(&mut self, class: &str, object: u64, values: &[(&str, u64)]) {
        for (name, value) in values {
            let Some(field) = self.structs.field(&format!("{class}::{name}")) else { continue };
            let (key, offset, width) =
                ((field.owner, field.name), field.offset, self.structs.width(field.type_string));
            let address = offset.map_or_else(|| self.allocate(width), |offset| object + offset);
            self.statics.extend(offset.is_none().then_some((key, address)));
            self.put(address, width, *value);
        }
    }

    /// Takes the assembled bytes, and fills in the words that point at them.
    pub fn attach(&mut self, code: &mut Assembled) {
        self.text = std::mem::take(&mut code.bytes);
        for (address, label) in std::mem::take(&mut self.pending) {
            self.put(address, self.word, code.address(label));
        }
    }
}
