//! An nmethod's debug information and header (`code/nmethod.cpp`,
//! `code/debugInfoRec.cpp`).

use std::collections::HashMap;

use super::bytecode::Place;
use super::code_cache::Extent;
use super::jvm::Jvm;
use super::machine::Version;
use super::stream::Stream;
use crate::case::Tier;
use crate::emit::{Assembled, Label};

/// `InvocationEntryBci`, and an offset that stands for none.
const NONE: u64 = u64::MAX;
const PC_DESC_SIZE: usize = 16;
/// The flags of a PcDesc.
pub(super) const REEXECUTE: u32 = 1;
pub(super) const IS_METHOD_HANDLE_INVOKE: u32 = 2;
/// The list of locals that every scope shares, and its offset: one value, which is
/// a location, and an invalid one.
const DEAD_LOCAL: [u32; 3] = [1, 0, 0];
const LOCALS: u32 = 1;
/// JDK 25 keeps relocations ahead of the metadata. Only their size matters here.
const RELOCATIONS: usize = 24;

pub(super) struct Nmethod {
    pub method: usize,
    pub tier: Tier,
    /// In bytes.
    pub frame_size: i32,
    pub original_pc_offset: i32,
    pub header: Label,
    pub verified_entry: Label,
    pub frame_complete: Label,
    /// The bytecode index and the entry.
    pub osr: Option<(u32, Label)>,
    pub stubs: Label,
    pub exception_handler: Label,
    pub deopt_handler: Label,
    /// The deopt handler for calls of method handles, if it makes any.
    pub method_handle_handler: Option<Label>,
    /// Each PcDesc's pc, scope and flags.
    pcs: Vec<(Label, u32, u32)>,
    scopes: Stream,
    /// Equal scopes are written once. By the caller's offset and the place.
    offsets: HashMap<(u32, Place), u32>,
    metadata: Vec<u64>,
}

impl Nmethod {
    /// Starts at its verified entry.
    pub fn new(jvm: &mut Jvm<'_>, method: usize, tier: Tier, frame_size: i32) -> Self {
        let [header, frame_complete, stubs, exception_handler, deopt_handler] =
            [(); 5].map(|()| jvm.program.new_label());
        let mut scopes = Stream::new(jvm.m.version);
        // Offset 0 means no scope.
        if tier != Tier::Native {
            scopes.bytes.push(0xff);
            DEAD_LOCAL.into_iter().for_each(|number| scopes.unsigned(number));
        }
        Self {
            method,
            tier,
            frame_size,
            original_pc_offset: 0,
            header,
            verified_entry: jvm.program.here(),
            frame_complete,
            osr: None,
            stubs,
            exception_handler,
            deopt_handler,
            method_handle_handler: None,
            pcs: Vec::new(),
            scopes,
            offsets: HashMap::new(),
            metadata: Vec::new(),
        }
    }

    /// Adds a PcDesc for `places`, the outermost first.
    pub fn describe(&mut self, jvm: &Jvm<'_>, pc: Label, places: &[Place], flags: u32) {
        let mut sender = 0;
        for &(method, bci) in places {
            sender = *self.offsets.entry((sender, (method, bci))).or_insert_with(|| {
                let (offset, address) =
                    (self.scopes.bytes.len() as u32, jvm.addresses.methods[method].method);
                let index = self.metadata.iter().position(|known| *known == address).unwrap_or_else(|| {
                    self.metadata.push(address);
                    self.metadata.len() - 1
                });
                // It has no expressions or monitors.
                [sender, index as u32 + 1, bci + 1, LOCALS, 0, 0]
                    .into_iter()
                    .for_each(|it| self.scopes.unsigned(it));
                offset
            });
        }
        self.pcs.push((pc, sender, flags));
    }

    /// The sizes of its metadata, its scopes and its PcDescs.
    fn sizes(&self, word: usize) -> [usize; 3] {
        let sentinels = if self.tier == Tier::Native { 0 } else { 2 };
        [
            self.metadata.len() * word,
            self.scopes.bytes.len().next_multiple_of(word),
            (self.pcs.len() + sentinels) * PC_DESC_SIZE,
        ]
    }

    /// The bytes that follow the code in the blob. JDK 25 keeps them elsewhere.
    pub fn data_size(&self, jvm: &Jvm<'_>) -> u32 {
        if jvm.m.version == Version::Jdk25 {
            0
        } else {
            self.sizes(jvm.m.word as usize).iter().sum::<usize>() as u32
        }
    }

    fn pc_descs(&self, code: &Assembled, extent: &Extent) -> Vec<u8> {
        let offset = |address: u64| (address - extent.code) as u32;
        let described =
            self.pcs.iter().map(|(pc, scope, flags)| [offset(code.address(*pc)), *scope, 0, *flags]);
        let [first, last] = [u32::MAX, offset(extent.code_end) + 1]
            .map(|pc| (self.tier != Tier::Native).then_some([pc, 0, 0, 0]));
        first.into_iter().chain(described).chain(last).flatten().flat_map(u32::to_le_bytes).collect()
    }

    /// Writes the debug information and the fields that locate it.
    fn write_data(&self, jvm: &mut Jvm<'_>, code: &Assembled, extent: &Extent) {
        let (word, blob, memory) = (jvm.m.word as usize, extent.blob, &mut jvm.memory);
        let metadata: Vec<_> =
            self.metadata.iter().flat_map(|it| it.to_le_bytes().into_iter().take(word)).collect();
        let (pcs, [metadata_size, scopes_size, pcs_size]) =
            (self.pc_descs(code, extent), self.sizes(word).map(|it| it as u64));
        if jvm.m.version == Version::Jdk25 {
            let mutable = memory.add_bytes(&[&[0; RELOCATIONS], &metadata[..]].concat());
            let immutable = memory.allocate(pcs_size + scopes_size);
            memory.write(immutable, &[&pcs[..], &self.scopes.bytes].concat());
            let relocations = RELOCATIONS as u64;
            let fields = [
                ("_mutable_data", mutable),
                ("_relocation_size", relocations),
                ("_mutable_data_size", relocations + metadata_size),
            ];
            memory.set("CodeBlob", blob, &fields);
            let fields = [
                ("_immutable_data", immutable),
                ("_immutable_data_size", pcs_size + scopes_size),
                ("_scopes_data_offset", pcs_size),
            ];
            return memory.set("nmethod", blob, &fields);
        }
        let (scopes, end) = (extent.data + metadata_size, extent.end - blob);
        memory.write(extent.data, &[&metadata[..], &self.scopes.bytes].concat());
        memory.write(scopes + scopes_size, &pcs);
        memory.set("CompiledMethod", blob, &[("_scopes_data_begin", scopes)]);
        let fields = [
            ("_oops_offset", extent.data - blob),
            ("_metadata_offset", extent.data - blob),
            ("_scopes_data_offset", scopes - blob),
            ("_scopes_pcs_offset", scopes + scopes_size - blob),
            ("_dependencies_offset", end),
            ("_handler_table_offset", end),
            ("_nul_chk_table_offset", end),
            ("_nmethod_end_offset", end),
        ];
        memory.set("nmethod", blob, &fields);
    }

    /// Writes what an nmethod has beyond any blob. `id` counts compilations.
    pub fn write(&self, jvm: &mut Jvm<'_>, code: &Assembled, extent: &Extent, id: u64) {
        let (blob, method) = (extent.blob, jvm.addresses.methods[self.method].method);
        let handler = |label| if self.tier == Tier::Native { 0 } else { code.address(label) - blob };
        let (verified, deopt) = (code.address(self.verified_entry), handler(self.deopt_handler));
        let second_handler = self.method_handle_handler.map(handler);
        let level = match self.tier {
            Tier::Baseline => 3,
            Tier::Optimising => 4,
            Tier::Interpreted | Tier::Native => 0,
        };
        let fields = [
            ("_method", method),
            ("_compile_id", id),
            ("_comp_level", level),
            ("_entry_bci", self.osr.map_or(NONE, |(bci, _)| bci.into())),
            ("_osr_entry_point", self.osr.map_or(extent.code, |(_, entry)| code.address(entry))),
            ("_entry_point", extent.code),
            ("_verified_entry_point", verified),
            ("_verified_entry_offset", verified - extent.code),
            ("_consts_offset", extent.code - blob),
            ("_stub_offset", code.address(self.stubs) - blob),
            ("_exception_offset", handler(self.exception_handler)),
            ("_deoptimize_offset", deopt),
            ("_deopt_handler_offset", deopt),
            ("_deoptimize_mh_offset", second_handler.unwrap_or(NONE)),
            ("_deopt_mh_handler_offset", second_handler.unwrap_or(NONE)),
            ("_orig_pc_offset", self.original_pc_offset as u64),
        ];
        jvm.memory.set("nmethod", blob, &fields);
        let second_handler = second_handler.map_or(0, |offset| blob + offset);
        let fields = [
            ("_method", method),
            ("_deopt_handler_begin", blob + deopt),
            ("_deopt_mh_handler_begin", second_handler),
        ];
        jvm.memory.set("CompiledMethod", blob, &fields);
        let name = jvm.memory.string(if self.tier == Tier::Native { "native nmethod" } else { "nmethod" });
        let fields = [
            ("_name", name),
            ("_frame_size", (self.frame_size / jvm.m.word) as u64),
            ("_frame_complete_offset", code.address(self.frame_complete) - extent.code),
        ];
        jvm.memory.set("CodeBlob", blob, &fields);
        self.write_data(jvm, code, extent);
    }
}
