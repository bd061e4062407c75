//! The names of Java methods, by the truth's own reading of the vmStructs tables.

use std::collections::HashMap;

use framecheck_recording::Stop;

use super::code_map::exported;
use crate::Error;

/// The fields that are needed, each under the name that JDK 17 has for it, with those of
/// other releases. A type stands for its size.
const NEEDED: [&[&str]; 10] = [
    &["CompiledMethod::_method", "nmethod::_method"],
    &["Method::_constMethod"],
    &["ConstMethod::_constants"],
    &["ConstMethod::_name_index"],
    &["ConstMethod::_signature_index"],
    &["ConstantPool"],
    &["ConstantPool::_pool_holder"],
    &["Klass::_name"],
    &["Symbol::_length"],
    &["Symbol::_body"],
];

pub(super) struct MethodNames(HashMap<&'static str, u64>);

impl MethodNames {
    /// Those of the JVM that the process has loaded, if any.
    pub fn find(stop: &Stop<'_>) -> Result<Option<Self>, Error> {
        let Some(all) = stop.process.modules.iter().find_map(|module| exported(module, stop)) else {
            return Ok(None);
        };
        let offset = |names: &'static [&'static str]| {
            let found = names.iter().find_map(|name| Some((names[0], all.get(*name)?.offset)));
            found.ok_or_else(|| Error::Unsupported(format!("the JVM's vmStructs tables lack {}", names[0])))
        };
        Ok(Some(Self(NEEDED.into_iter().map(offset).collect::<Result<_, _>>()?)))
    }

    fn pointer(&self, stop: &Stop<'_>, object: u64, field: &str) -> Option<u64> {
        stop.memory.word(stop.process.arch, object.checked_add(self.0[field])?)
    }

    fn short(&self, stop: &Stop<'_>, object: u64, field: &str) -> Option<u16> {
        let mut bytes = [0; 2];
        stop.memory.read(object.checked_add(self.0[field])?, &mut bytes)?;
        Some(u16::from_le_bytes(bytes))
    }

    fn symbol(&self, stop: &Stop<'_>, symbol: u64) -> Option<String> {
        let mut bytes = vec![0; self.short(stop, symbol, "Symbol::_length")?.into()];
        stop.memory.read(symbol.checked_add(self.0["Symbol::_body"])?, &mut bytes)?;
        String::from_utf8(bytes).ok()
    }

    /// The `Method` that the nmethod at `blob` was compiled from.
    pub fn compiled_from(&self, stop: &Stop<'_>, blob: u64) -> Option<u64> {
        self.pointer(stop, blob, "CompiledMethod::_method")
    }

    /// The class, name and descriptor of the `Method` at `method`.
    pub fn of(&self, stop: &Stop<'_>, method: u64) -> Option<[String; 3]> {
        let constant = self.pointer(stop, method, "Method::_constMethod")?;
        let pool = self.pointer(stop, constant, "ConstMethod::_constants")?;
        let entry = |index| {
            let slot = u64::from(self.short(stop, constant, index)?) * stop.process.arch.word() as u64;
            // JDK 8 flags an entry in its lowest bit.
            self.symbol(stop, self.pointer(stop, pool.checked_add(slot)?, "ConstantPool")? & !1)
        };
        let class = self.pointer(stop, pool, "ConstantPool::_pool_holder")?;
        Some([
            self.symbol(stop, self.pointer(stop, class, "Klass::_name")?)?,
            entry("ConstMethod::_name_index")?,
            entry("ConstMethod::_signature_index")?,
        ])
    }
}
