//! The state of the JVM that is being generated, and the list of code to do.

use std::collections::BTreeMap;
use std::ops::Range;

use framecheck_recording::Arch;

use super::body::Body;
use super::bytecode::{Class, Entry};
use super::machine::{Machine, Version};
use super::memory::{Memory, Word};
use super::metadata::MethodAddresses;
use super::nmethod::Nmethod;
use super::routine::{Adapter, Part, Routine};
use super::structs::Structs;
use super::vm::{CFrame, Table, Vm};
use crate::case::{Site, Tier};
use crate::emit::{Label, Masm, Op, Origin, Program};
use crate::{Case, CaseError};

/// A routine that something refers to.
pub(super) struct Generated {
    pub label: Label,
    /// If it does not, it is a trap.
    runs: bool,
    pub ops: Range<usize>,
    /// In bytes, if it gives its blob one.
    pub frame_size: i32,
}

/// Where the data is that code refers to.
#[derive(Default)]
pub(super) struct Addresses {
    pub thread: u64,
    pub polling_page: u64,
    pub cache: u64,
    pub dispatch_table: u64,
    /// Holds the counters of loops while their frame is replaced.
    pub counters: u64,
    pub methods: Vec<MethodAddresses>,
}

pub(super) struct Jvm<'a> {
    pub case: &'a Case,
    pub class: &'a Class,
    pub m: Machine,
    pub program: Program,
    pub memory: Memory,
    pub addresses: Addresses,
    pub routines: BTreeMap<Routine, Generated>,
    wanted: Vec<Routine>,
    /// By function, and by loop if it is for OSR.
    pub nmethods: BTreeMap<(usize, Option<Site>), Nmethod>,
    /// The address of a pointer to each table, and its keys and values.
    pub tables: BTreeMap<Table, (u64, Vec<[Word; 2]>)>,
    pub call_stub_return: Label,
    pub return_addresses: Vec<Label>,
    /// The catch blocks of C1, which a stub makes its return address.
    pub catch_pads: Vec<Label>,
    /// Where the metadata gives a frame's logical frames: the pc, whether that is
    /// a return address, and whether it is the interpreter's.
    pub carried: Vec<(Label, bool, bool)>,
    /// The code that is emitted next runs with the frame and the bytecode pointer
    /// that it was dispatched with.
    pub is_at_bytecode: bool,
    /// The frame size of the routine at hand.
    pub frame_size: i32,
}

impl<'a> Jvm<'a> {
    pub fn new(case: &'a Case, class: &'a Class, arch: Arch, version: Version) -> Self {
        let (m, mut program, word) = (Machine::new(arch, version), Program::new(), arch.word() as u64);
        let mut memory = Memory::new(Structs::new(m), word, case.bases.clone());
        memory.allocate(case.conditions as u64 * word);
        let addresses = Addresses {
            thread: memory.instance("JavaThread", 0),
            polling_page: memory.allocate(word),
            dispatch_table: memory.allocate(256 * word),
            counters: memory.allocate(u64::from(class.counters) * word),
            ..Addresses::default()
        };
        memory.put_word(addresses.thread + m.polling_word() as u64, Self::DISARMED.into());
        memory.put_word(addresses.thread + m.polling_page() as u64, Word::Number(addresses.polling_page));
        let (routines, wanted, nmethods, tables, return_addresses, catch_pads, carried) = Default::default();
        Self {
            case,
            class,
            m,
            call_stub_return: program.new_label(),
            program,
            memory,
            addresses,
            routines,
            wanted,
            nmethods,
            tables,
            return_addresses,
            catch_pads,
            carried,
            is_at_bytecode: false,
            frame_size: 0,
        }
    }

    /// A polling word that no stack pointer is above.
    pub const DISARMED: i32 = -2;

    /// The label of a routine that may never run.
    pub fn mention(&mut self, routine: Routine) -> Label {
        let new = || Generated { label: self.program.new_label(), runs: false, ops: 0..0, frame_size: 0 };
        self.routines.entry(routine).or_insert_with(new).label
    }

    /// The label of a routine that will run.
    pub fn demand(&mut self, routine: Routine) -> Label {
        let label = self.mention(routine);
        if self.routines.get_mut(&routine).is_some_and(|it| !std::mem::replace(&mut it.runs, true)) {
            self.wanted.push(routine);
        }
        label
    }

    /// The address of a routine, or null if nothing refers to it.
    pub fn existing(&self, routine: Routine) -> Word {
        self.routines.get(&routine).map_or(Word::Number(0), |it| Word::Code(it.label))
    }

    /// Whether a method has an nmethod. An `inline` has none.
    pub fn is_compiled(&self, method: usize) -> bool {
        self.case.functions.get(method).is_some_and(|function| match function.tier {
            Tier::Interpreted => false,
            Tier::Native => function.wrapper,
            Tier::Baseline | Tier::Optimising => true,
        })
    }

    /// The method through which method handles are called. It follows the class's own.
    pub fn linker(&self) -> usize {
        self.class.methods.len()
    }

    pub fn is_native(&self, method: usize) -> bool {
        self.class.methods[method].is_native
    }

    /// Generates all the code, and the data that points at it.
    pub fn generate(&mut self) -> Result<(), CaseError> {
        self.write_class();
        self.demand(Routine::Start);
        self.demand_for_bytecodes();
        while let Some(routine) = self.wanted.pop() {
            self.define(routine, |jvm| jvm.emit_routine(routine))?;
        }
        // Every JVM has these, and its tables point at them.
        self.mention(Routine::MethodEntry);
        self.mention(Routine::CallStub);
        let idle: Vec<_> =
            self.routines.iter().filter(|(_, it)| !it.runs).map(|(routine, _)| *routine).collect();
        for routine in idle {
            self.define(routine, |jvm| {
                jvm.emit(Op::Trap);
                if routine == Routine::CallStub {
                    jvm.bind(jvm.call_stub_return);
                    jvm.emit(Op::Trap);
                }
                Ok(())
            })?;
        }
        self.link_class();
        self.write_tables();
        Ok(())
    }

    fn demand_for_bytecodes(&mut self) {
        let usage = &self.class.usage;
        for opcode in &usage.opcodes {
            let template = Word::Code(self.demand(Routine::Template(*opcode)));
            self.memory
                .put_word(self.addresses.dispatch_table + *opcode as u64 * self.m.word as u64, template);
        }
        for entry in &usage.entries {
            match *entry {
                Entry::Method(method) => self.demand_from_interpreter(method),
                Entry::Linker(_) => _ = self.demand(Routine::Linker),
                Entry::Vm(function) => _ = self.demand(Routine::Vm(function)),
                _ => {}
            }
        }
        if usage.returns {
            self.demand(Routine::ReturnEntry);
        }
        for (function, site) in &usage.replaced {
            self.demand(Routine::Nmethod(*function, Some(*site), Part::Verified));
        }
        self.add_exception_tables();
    }

    fn define(
        &mut self,
        routine: Routine,
        emit: impl FnOnce(&mut Self) -> Result<(), CaseError>,
    ) -> Result<(), CaseError> {
        let (start, label) = (self.program.len(), self.mention(routine));
        (self.program.origin, self.frame_size) = (Origin::START_UP, 0);
        self.bind(label);
        emit(self)?;
        self.is_at_bytecode = false;
        if let Some(generated) = self.routines.get_mut(&routine) {
            (generated.ops, generated.frame_size) = (start..self.program.len(), self.frame_size);
        }
        Ok(())
    }

    fn emit_routine(&mut self, routine: Routine) -> Result<(), CaseError> {
        match routine {
            Routine::Start => self.start_up(),
            Routine::Native(function) => Body::lower_native(self, function)?,
            Routine::Vm(function) => self.vm_function(function),
            Routine::ForwardException => self.forward_exception(),
            Routine::CallStub => self.call_stub(),
            Routine::CatchException => self.catch_exception(),
            Routine::ReturnEntry => self.return_entry(),
            Routine::DeoptEntry(step) => self.deopt_entry(step),
            Routine::RethrowEntry => self.rethrow_entry(),
            Routine::ThrowEntry => self.throw_entry(),
            Routine::RemoveActivation => self.remove_activation_entry(),
            Routine::MethodEntry => self.method_entry(),
            Routine::Linker => self.interpreted_linker(),
            Routine::NativeEntry { synchronized } => self.native_entry(synchronized),
            Routine::SignatureHandler => self.signature_handler(),
            Routine::ResultHandler => self.emit(Op::Return),
            Routine::Template(opcode) => self.template(opcode),
            Routine::ArrayCopy => self.array_copy(),
            Routine::ArrayFill => self.array_fill(),
            Routine::EntryBarrier => self.entry_barrier_stub(),
            Routine::Adapter(parameters, Adapter::I2c) => self.i2c(parameters),
            Routine::Adapter(parameters, Adapter::C2i(Part::Verified)) => self.c2i(parameters),
            Routine::Adapter(parameters, Adapter::C2i(Part::Unverified)) => {
                self.check_inline_cache(Routine::Adapter(parameters, Adapter::C2i(Part::Verified)))
            }
            Routine::InlineCacheMiss | Routine::UnusedDeoptEntry => unreachable!("{routine:?} never runs"),
            Routine::ResolveCall => self.resolve_stub(),
            Routine::VtableStub => self.vtable_stub(),
            Routine::ItableStub => self.itable_stub(),
            Routine::InlineCacheStub(method) => self.inline_cache_stub(method),
            Routine::SafepointBlob => self.safepoint_blob(),
            Routine::Deoptimise => self.deoptimise(),
            Routine::DeoptimiseThrowing => self.deoptimise_throwing(),
            Routine::DeoptimiseThrown => self.deoptimise_thrown(),
            Routine::Unpack => self.unpack(),
            Routine::UncommonTrapBlob => self.uncommon_trap_blob(),
            Routine::ExceptionBlob => self.exception_blob(),
            Routine::RethrowStub => self.rethrow_stub(),
            Routine::UnwindException => self.unwind_exception(),
            Routine::ThrowRangeCheck => self.throw_range_check(),
            Routine::ForwardInFrame => self.forward_in_frame(),
            Routine::HandleException => self.handle_exception_from_callee(),
            Routine::Nmethod(function, osr, Part::Unverified) => {
                self.check_inline_cache(Routine::Nmethod(function, osr, Part::Verified))
            }
            Routine::Nmethod(method, ..) if method == self.linker() => self.link_to_target(),
            Routine::Nmethod(function, ..) if self.is_native(function) => self.native_wrapper(function),
            Routine::Nmethod(function, osr, _) => Body::lower_nmethod(self, function, osr)?,
        }
        Ok(())
    }

    /// A program's ends the chain of frames as a C library's `_start` does.
    fn start_up(&mut self) {
        if self.case.own.is_some() {
            let frame = CFrame { saves: false, locals: 0 };
            self.c_prologue(frame);
            self.call_from_native(self.case.main);
            return self.c_epilogue(frame);
        }
        self.constant(self.m.fp, 0);
        self.call_from_native(self.case.main);
        self.emit(Op::Exit);
    }

    /// Calls a function from C.
    pub fn call_from_native(&mut self, callee: usize) -> Label {
        if self.is_native(callee) {
            return self.call(Routine::Native(callee));
        }
        self.demand_from_interpreter(callee);
        self.constant(self.m.arguments[1], self.addresses.methods[callee].method);
        self.call(Routine::Vm(Vm::CallHelper))
    }
}
