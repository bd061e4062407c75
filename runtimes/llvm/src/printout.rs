//! Stack maps as text.

use core::fmt;

use framecheck_core::{Arch, Reg, Workspace};

use crate::{CallSite, Function, Kind, Kinds, Loaded, Location, Operands, Place, StackMap, inlining};

/// Shows stack maps in full, a line for each location.
pub struct Printout<'a> {
    maps: &'a [StackMap],
    file: Option<&'a Loaded<'a>>,
    kinds: &'a Kinds,
}

impl<'a> Printout<'a> {
    /// The maps of a bare section, where registers have only numbers.
    pub fn of_section(maps: &'a [StackMap], kinds: &'a Kinds) -> Self {
        Self { maps, file: None, kinds }
    }

    /// The maps of a file, with register names and frame pointer deltas.
    pub fn of_file(file: &'a Loaded<'a>, kinds: &'a Kinds) -> Self {
        Self { maps: &file.maps, file: Some(file), kinds }
    }

    fn arch(&self) -> Option<Arch> {
        self.file.map(|file| file.arch)
    }

    fn register(&self, number: u16) -> impl fmt::Display {
        let name = self
            .arch()
            .zip(u8::try_from(number).ok())
            .and_then(|(arch, number)| arch.register_name(Reg(number)));
        fmt::from_fn(move |f| match name {
            Some(name) => write!(f, "{name}(#{number})"),
            None => write!(f, "#{number}"),
        })
    }

    fn place(&self, location: &Location) -> impl fmt::Display {
        fmt::from_fn(move |f| match location.place {
            Place::Register(number, 0) => write!(f, "Register {}", self.register(number)),
            Place::Register(number, bit) => write!(f, "Register {} from bit {bit}", self.register(number)),
            Place::Direct(base, offset) => write!(f, "Direct {} {offset:+}", self.register(base)),
            Place::Indirect(base, offset) => write!(f, "Indirect [{} {offset:+}]", self.register(base)),
            Place::Constant(value) => write!(f, "Constant {value}"),
            Place::ConstantIndex(index, value) => write!(f, "ConstantIndex {index} = {value}"),
        })
    }

    fn function(
        &self,
        f: &mut fmt::Formatter<'_>,
        function: &Function,
        fp_delta: Option<i32>,
    ) -> fmt::Result {
        f.write_str("  function")?;
        if let Some(name) = &function.name {
            write!(f, " {}", name.escape_debug())?;
        }
        write!(f, " at {}: stack size ", function.address)?;
        match function.stack_size {
            Some(size) => write!(f, "{size}")?,
            None => f.write_str("dynamic")?,
        }
        write!(f, ", records {}", function.records.len())?;
        if let Some(length) = function.length {
            write!(f, ", length {length}")?;
        }
        if let Some(delta) = fp_delta {
            write!(f, ", fp delta {delta}")?;
        }
        writeln!(f)?;
        let mut sites = function.records.iter().map(|record| CallSite {
            function,
            record,
            kind: self.kinds.of(record.id),
        });
        sites.try_for_each(|site| self.record(f, &site))
    }

    fn record(&self, f: &mut fmt::Formatter<'_>, site: &CallSite<'_>) -> fmt::Result {
        let (record, operands) = (site.record, site.operands());
        let kind = match site.kind {
            Kind::Statepoint if operands.is_none() => "not a statepoint",
            Kind::Statepoint => "statepoint",
            Kind::Stackmap => "stackmap",
            Kind::Patchpoint => "patchpoint",
        };
        writeln!(f, "    record {} at offset {}: {kind}", record.id, record.offset)?;
        for (index, location) in record.locations.iter().enumerate() {
            write!(f, "      location {index}: {}, size {}", self.place(location), location.size)?;
            match operands.filter(|_| site.kind == Kind::Statepoint) {
                Some(operands) => writeln!(f, "  ; {}", meaning(&operands, index))?,
                None => writeln!(f)?,
            }
        }
        for live in &record.live_outs {
            writeln!(f, "      live-out: {}, size {}", self.register(live.register), live.size)?;
        }
        for frame in operands.and_then(|operands| inlining::frames(operands.deopt)).into_iter().flatten() {
            let value = |location: Option<&Location>| {
                let location = location.copied();
                fmt::from_fn(move |f| match (&location, location.and_then(|it| it.constant())) {
                    (_, Some(constant)) => write!(f, "{constant}"),
                    (Some(location), _) => write!(f, "in {}", self.place(location)),
                    (None, _) => f.write_str("missing"),
                })
            };
            writeln!(
                f,
                "      frame: function {}, bytecode offset {}",
                value(frame.function),
                value(frame.position)
            )?;
        }
        Ok(())
    }
}

/// What location `index` of a statepoint is for.
fn meaning(operands: &Operands<'_>, index: usize) -> &'static str {
    match (index, index.checked_sub(3 + operands.deopt.len())) {
        (0, _) => "calling convention",
        (1, _) => "flags",
        (2, _) => "deopt count",
        (_, None) => "deopt",
        (_, Some(root)) if root >= 2 * operands.gc_pairs.len() => "gc alloca",
        (_, Some(root)) if root % 2 == 0 => "gc base",
        _ => "gc derived",
    }
}

impl fmt::Display for Printout<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut workspace = Workspace::new();
        for (module, map) in self.maps.iter().enumerate() {
            let records: usize = map.functions.iter().map(|function| function.records.len()).sum();
            let (functions, constants) = (map.functions.len(), map.constants.len());
            writeln!(
                f,
                "stack map {module}: version 3, functions {functions}, constants {constants}, records {records}"
            )?;
            for (index, constant) in map.constants.iter().enumerate() {
                writeln!(f, "  constant {index}: {constant}")?;
            }
            let deltas = self.file.map(|file| file.fp_deltas(module, &mut workspace)).unwrap_or_default();
            for (index, function) in map.functions.iter().enumerate() {
                self.function(f, function, deltas.get(index).copied().flatten())?;
            }
        }
        Ok(())
    }
}
