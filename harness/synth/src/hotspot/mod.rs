//! The HotSpot dialects: a small JVM with the code shapes and the tables of JDK
//! 8, 17 or 25.
//!
//! Every function and `inline` is a method of one class, with bytecodes. A
//! function also has an nmethod unless it is interpreted. The interpreter, stubs
//! and VM functions are generated on demand, and the case's profile prunes the
//! compiled code, so that an image holds only what runs.
//!
//! Shapes follow `src/hotspot/cpu/{x86,aarch64,arm}` wherever they touch the
//! stack, return addresses or the registers that describe a frame. The
//! straight-line code between is shortened.

mod body;
mod bytecode;
mod call_stub;
mod calls;
mod code_cache;
mod deoptimisation;
mod exceptions;
mod exports;
mod frames;
mod interpreter;
mod jvm;
mod machine;
mod masm;
mod memory;
mod metadata;
mod native_entry;
mod nmethod;
mod routine;
mod stream;
mod structs;
mod stubs;
mod templates;
mod vm;

use std::fmt::Display;

use framecheck_recording::Arch;

use self::bytecode::Class;
use self::jvm::Jvm;
use self::machine::Version;
use crate::case::{Action, Event, Mode, Survey};
use crate::elf::{LARGEST_STACK, Linker};
use crate::emit::{Assembled, assemble};
use crate::{Built, Case, CaseError, Dialect, Safepoint, Witness};

pub(crate) const JDK_8: Dialect = dialect("8", |case, arch| build(case, arch, Version::Jdk8));
pub(crate) const JDK_17: Dialect =
    Dialect { label: |_| "live", ..dialect("17", |case, arch| build(case, arch, Version::Jdk17)) };
pub(crate) const JDK_25: Dialect = dialect("25", |case, arch| build(case, arch, Version::Jdk25));

const fn dialect(version: &'static str, build: fn(&Case, Arch) -> Result<Built, CaseError>) -> Dialect {
    Dialect {
        runtime: "hotspot",
        version,
        summary: "nmethods, the interpreter and stubs, found through vmStructs",
        label: |arch| if arch == Arch::X86_64 { "live" } else { "from source" },
        obstacle,
        build,
    }
}

fn obstacle(case: &Case) -> Option<CaseError> {
    let lacking = case.first_lacking(|action| match action {
        Action::Alloca(_) => Some("HotSpot's frames have a fixed size"),
        Action::TailCall { .. } => Some("HotSpot makes no tail calls"),
        Action::Suspend => Some("HotSpot suspends whole threads, and no single frame"),
        _ => action.needs_tracing_jit().or(action.needs_bare_process()),
    });
    lacking.or_else(|| Class::compile(case).err())
}

fn build(case: &Case, arch: Arch, version: Version) -> Result<Built, CaseError> {
    let failed = |error: &dyn Display| case.unencodable(arch, error);
    let class = Class::compile(case)?;
    let mut jvm = Jvm::new(case, &class, arch, version);
    let survey = jvm.survey();
    if survey.stack > LARGEST_STACK {
        return Err(failed(&"its interpreter frames need too much stack"));
    }
    jvm.generate()?;
    let cache = jvm.lay_out();
    let mut code = assemble(arch, &jvm.program, case.bases.text).map_err(|error| failed(&error))?;
    jvm.memory.attach(&mut code);
    jvm.write_code_cache(&cache, &code);
    let variables = jvm.export_tables();

    let (native, generated) =
        jvm.memory.text.split_at((code.address(cache.start) - case.bases.text) as usize);
    let mut linker = Linker::of(case, arch, native);
    linker.add_section(".code_cache", generated);
    linker.symbols = cache.symbols(&code);
    linker.return_addresses = jvm.return_addresses.iter().map(|label| code.address(*label)).collect();
    (linker.data, linker.variables) = (std::mem::take(&mut jvm.memory.data), variables);
    let image = linker.link(&code.notes, survey).map_err(|error| failed(&error))?;
    Ok(Built { image, witness: jvm.into_witness(code) })
}

impl Jvm<'_> {
    /// Adds to the case's needs those of the stack bang, of the interpreter and
    /// of the VM's own frames.
    fn survey(&self) -> Survey {
        let Survey { instructions, stack, depth } = self.case.survey;
        let interprets = |site| self.case.profile.has(site, Mode::Interpreted, Event::Starts);
        let words = self.class.methods.iter().map(|method| method.locals + self.class.max_stack).max();
        let frame = 256 + 16 * u64::from(words.unwrap_or(0));
        let is_all_compiled = !self.case.statements().any(|statement| interprets(statement.site))
            && !self.class.methods.iter().any(|method| method.is_native);
        let frames = if is_all_compiled { 2 } else { depth + 2 };
        Survey {
            instructions: 64 * instructions,
            stack: stack + frames * 2 * frame + u64::from(self.m.shadow_zone) + 8192,
            depth,
        }
    }

    fn into_witness(self, code: Assembled) -> Witness {
        let continuations: Vec<_> = self
            .routines
            .iter()
            .filter(|(routine, _)| routine.is_continuation())
            .map(|(_, it)| it.label)
            .collect();
        let returns = continuations.iter().map(|label| (*label, true, true));
        let safepoints =
            self.carried.iter().copied().chain(returns).map(|(label, returned, is_interpreted)| {
                ((code.address(label), returned), Safepoint { is_interpreted, values: Vec::new() })
            });
        let methods = || self.class.methods.iter().zip(&self.addresses.methods);
        Witness {
            safepoints: safepoints.collect(),
            continuations: continuations
                .iter()
                .chain(&self.catch_pads)
                .map(|label| code.address(*label))
                .collect(),
            bytecodes: methods().flat_map(|(method, at)| method.witness(at.method, at.code)).collect(),
            functions: methods().map(|(method, at)| (at.method, method.name)).collect(),
            notes: code.notes,
            scopes: self.program.scopes,
            ..Witness::default()
        }
    }
}
