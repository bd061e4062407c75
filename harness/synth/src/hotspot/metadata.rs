//! Writes the class: its Klass, constant pool and cache, and its Methods.

use super::bytecode::{Entry, Method, Place};
use super::jvm::Jvm;
use super::memory::Word;
use super::routine::{Adapter, Part, Routine};
use super::stream::line_table;

const ACC_NATIVE: u64 = 0x100;
const HAS_LINE_NUMBER_TABLE: u64 = 1;

/// Where one method is.
#[derive(Clone, Copy)]
pub(super) struct MethodAddresses {
    pub method: u64,
    /// Its first bytecode.
    pub code: u64,
    /// An object on which any kind of dispatch finds this method.
    pub receiver: u64,
    pub klass: u64,
}

/// The words of a receiver's Klass that stubs read. The first two also serve as
/// what an inline cache holds.
pub(super) mod klass {
    pub const VTABLE: i32 = 0;
    pub const SELF: i32 = 1;
    /// Pairs of an interface and its method. The second pair is the one sought.
    pub const ITABLE: i32 = 2;
    pub const INTERFACE: u32 = 2;
}

impl Jvm<'_> {
    /// Writes what does not depend on the code.
    pub fn write_class(&mut self) {
        let (class, word) = (self.class, self.m.word as u64);
        self.addresses.cache = self.memory.allocate(2 * word * class.cache.len() as u64);
        let own: Vec<_> = class.methods.iter().map(|method| (self.case.name(method.name), method)).collect();
        self.add_class("Case", &own);
        let linker = Method {
            is_native: true,
            parameters: 1,
            locals: 1,
            code: vec![],
            lines: vec![],
            ..class.methods[0]
        };
        self.add_class("java/lang/invoke/MethodHandle", &[("linkToVirtual", &linker)]);
    }

    fn add_class(&mut self, name: &str, methods: &[(&str, &Method)]) {
        // Index 0 is unused. Each method has a name and a signature.
        let (word, length) = (self.m.word as u64, 1 + 2 * methods.len());
        let pool = self.memory.instance("ConstantPool", length * word as usize);
        let (holder, name) = (self.memory.instance("Klass", 0), self.add_symbol(name));
        self.memory.set("Klass", holder, &[("_name", name)]);
        let fields = [("_pool_holder", holder), ("_cache", self.addresses.cache), ("_length", length as u64)];
        self.memory.set("ConstantPool", pool, &fields);
        for (&(name, method), index) in methods.iter().zip((1..).step_by(2)) {
            let signature = format!("({})V", "I".repeat(method.parameters as usize - 1));
            for (text, index) in [(name, index), (&signature, index + 1)] {
                let symbol = self.add_symbol(text);
                self.memory.put(pool + self.memory.structs.size("ConstantPool") + index * word, word, symbol);
            }
            let addresses = self.add_method(method, pool, index);
            self.addresses.methods.push(addresses);
        }
    }

    fn add_symbol(&mut self, text: &str) -> u64 {
        let symbol = self.memory.instance("Symbol", text.len());
        self.memory.set("Symbol", symbol, &[("_length", text.len() as u64)]);
        self.memory.write(self.memory.address_of(symbol, "Symbol::_body"), text.as_bytes());
        symbol
    }

    fn add_method(&mut self, method: &Method, pool: u64, name_index: u64) -> MethodAddresses {
        let lines = line_table(self.m.version, method.lines.iter().map(|(bci, line, _)| (*bci, *line)));
        let tail = if method.is_native { Vec::new() } else { [&method.code[..], &lines].concat() };
        let (constant, header) =
            (self.memory.instance("ConstMethod", tail.len()), self.memory.structs.size("ConstMethod"));
        self.memory.write(constant + header, &tail);
        let (access, flags) = if method.is_native { (ACC_NATIVE, 0) } else { (0, HAS_LINE_NUMBER_TABLE) };
        let fields = [
            ("_constants", pool),
            ("_constMethod_size", (header + tail.len() as u64).div_ceil(self.m.word as u64)),
            ("_flags", flags),
            ("_flags._flags", flags),
            ("_code_size", method.code.len() as u64),
            ("_name_index", name_index),
            ("_signature_index", name_index + 1),
            ("_max_stack", self.class.max_stack.into()),
            ("_max_locals", method.locals.into()),
            ("_size_of_parameters", method.parameters.into()),
        ];
        self.memory.set("ConstMethod", constant, &fields);
        let address =
            self.memory.instance("Method", if method.is_native { 2 * self.m.word as usize } else { 0 });
        self.memory.set("Method", address, &[("_constMethod", constant), ("_access_flags", access)]);

        let interface = klass::INTERFACE.into();
        let klass =
            self.memory.add_words(&[address, 0, interface - 1, 0, interface, address].map(Word::Number));
        self.memory.put_word(klass + (klass::SELF * self.m.word) as u64, Word::Number(klass));
        let receiver = self.memory.add_words(&[1, klass].map(Word::Number));
        MethodAddresses { method: address, code: constant + header, receiver, klass }
    }

    /// The address of a bytecode.
    pub fn bcp(&self, (method, bci): Place) -> Word {
        Word::Number(self.addresses.methods[method].code + u64::from(bci))
    }

    /// Points the methods and the cache at the code that has been generated.
    pub fn link_class(&mut self) {
        let (class, word) = (self.class, self.m.word as u64);
        for index in 0..class.methods.len() {
            let entries = [
                ("Method::_i2i_entry", self.interpreter_entry(index)),
                ("Method::_from_interpreted_entry", self.entry_from_interpreter(index)),
                ("Method::_from_compiled_entry", self.entry_from_compiled(index, Part::Verified)),
            ];
            let nmethod = self
                .nmethods
                .get(&(index, None))
                .map(|nmethod| ("Method::_code", Word::Code(nmethod.header)));
            let values: Vec<_> = entries.map(|(field, routine)| (field, self.existing(routine))).into();
            for (field, value) in values.into_iter().chain(nmethod) {
                self.memory
                    .put_word(self.memory.address_of(self.addresses.methods[index].method, field), value);
            }
            if self.is_native(index) {
                self.link_native(index);
            }
        }
        let linker = self.addresses.methods[self.linker()].method;
        let entry = self.memory.address_of(linker, "Method::_from_interpreted_entry");
        self.memory.put_word(entry, self.existing(Routine::Linker));
        let is_returning = self.memory.allocate(word);
        for (entry, address) in class.cache.iter().zip((self.addresses.cache..).step_by(2 * word as usize)) {
            let value = match *entry {
                Entry::Number(number) => number.into(),
                Entry::Visits(counter) => Word::Number(self.case.bases.data + counter as u64 * word),
                Entry::IsReturning => Word::Number(is_returning),
                Entry::PollingWord => Word::Number(self.addresses.thread + self.m.polling_word() as u64),
                Entry::Vm(function) => self.existing(Routine::Vm(function)),
                Entry::Method(index) => self.link_invoke(address, index, class.methods[index].parameters),
                Entry::Linker(arguments) => self.link_invoke(address, self.linker(), arguments),
            };
            self.memory.put_word(address, value);
        }
    }

    /// Notes in a cache entry how many words the return entry is to pop, and gives its Method.
    fn link_invoke(&mut self, entry: u64, method: usize, arguments: u32) -> Word {
        self.memory.put_word(entry + self.m.word as u64, Word::Number(arguments.into()));
        Word::Number(self.addresses.methods[method].method)
    }

    fn interpreter_entry(&self, method: usize) -> Routine {
        let synchronized = self.case.functions.get(method).is_some_and(|function| function.synchronized);
        if self.is_native(method) { Routine::NativeEntry { synchronized } } else { Routine::MethodEntry }
    }

    /// Where the interpreter and the call stub enter a method.
    pub fn entry_from_interpreter(&self, method: usize) -> Routine {
        match self.is_compiled(method) {
            true => Routine::Adapter(self.class.methods[method].parameters, Adapter::I2c),
            false => self.interpreter_entry(method),
        }
    }

    pub fn entry_from_compiled(&self, method: usize, part: Part) -> Routine {
        match self.is_compiled(method) {
            true => Routine::Nmethod(method, None, part),
            false => Routine::Adapter(self.class.methods[method].parameters, Adapter::C2i(part)),
        }
    }

    /// Asks for all that a call from the interpreter or the call stub runs.
    pub fn demand_from_interpreter(&mut self, method: usize) {
        self.demand(self.entry_from_interpreter(method));
        if self.is_compiled(method) {
            self.demand(Routine::Nmethod(method, None, Part::Verified));
        } else if self.is_native(method) {
            self.demand(Routine::Native(method));
        }
    }
}
