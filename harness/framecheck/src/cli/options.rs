//! Options that several commands share.

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use framecheck::Error;
use framecheck::unwinder::{Registered, UNWINDERS, Unwinder};
use framecheck_recording::{Arch, RecordKind};
use framecheck_synth::{DIALECTS, Dialect};
use framecheck_trace::Stepper;

/// Which architectures and dialects to run.
#[derive(Args)]
pub struct Cells {
    /// The instruction set
    #[arg(long, default_value = Arch::HOST.name(), value_parser = PossibleValuesParser::new(Arch::ALL.map(Arch::name).into_iter().chain(["all"])))]
    arch: String,
    /// A runtime, or one version of it (repeatable) [default: all]
    #[arg(long, value_name = "NAME[@VERSION]", value_parser = runtime)]
    runtime: Vec<String>,
}

fn names(text: &str, dialect: &Dialect) -> bool {
    text == dialect.runtime || text == dialect.to_string()
}

fn runtime(text: &str) -> Result<String, String> {
    if DIALECTS.iter().any(|dialect| names(text, dialect)) {
        return Ok(text.into());
    }
    Err(format!(
        "expected one of: {}",
        DIALECTS.iter().map(Dialect::to_string).collect::<Vec<_>>().join(", ")
    ))
}

impl Cells {
    /// Fails at once if one of them cannot run here.
    pub fn chosen(&self) -> Result<Vec<(Arch, &'static Dialect)>, Error> {
        let arches = Arch::ALL.into_iter().filter(|arch| self.arch == "all" || self.arch == arch.name());
        arches.clone().try_for_each(|arch| Stepper::best_for(arch).map(drop))?;
        let wanted = |dialect: &&Dialect| {
            self.runtime.is_empty() || self.runtime.iter().any(|text| names(text, dialect))
        };
        Ok(arches
            .flat_map(|arch| DIALECTS.iter().filter(wanted).map(move |dialect| (arch, dialect)))
            .collect())
    }
}

pub fn unwinder_parser() -> impl TypedValueParser<Value = &'static Registered> {
    PossibleValuesParser::new(UNWINDERS.iter().map(|unwinder| unwinder.name))
        .try_map(|name| UNWINDERS.iter().find(|unwinder| unwinder.name == name).ok_or("no such unwinder"))
}

/// Whom to grade.
#[derive(Args)]
pub struct Grading {
    /// The unwinder to grade (repeatable)
    #[arg(long, value_name = "NAME", default_value = "core", value_parser = unwinder_parser())]
    unwinder: Vec<&'static Registered>,
}

impl Grading {
    /// A new instance of each chosen unwinder.
    pub fn unwinders(&self) -> Vec<Box<dyn Unwinder>> {
        let is_first = |(index, chosen): &(usize, &&Registered)| {
            self.unwinder[..*index].iter().all(|other| other.name != chosen.name)
        };
        self.unwinder.iter().enumerate().filter(is_first).map(|(_, chosen)| (chosen.make)()).collect()
    }
}

/// What a stack map does not say of its records.
#[derive(Args)]
pub struct RecordKinds {
    /// Stack map records with this id come from `stackmap` or `patchpoint`, not
    /// `statepoint` (repeatable)
    #[arg(long, value_name = "ID=KIND", value_parser = record_kind)]
    pub kind: Vec<(u64, RecordKind)>,
}

fn record_kind(text: &str) -> Result<(u64, RecordKind), String> {
    let (id, kind) = text.split_once('=').ok_or("expected ID=KIND")?;
    let id = id.strip_prefix("0x").map_or_else(|| id.parse(), |digits| u64::from_str_radix(digits, 16));
    let kind = match kind {
        "statepoint" => RecordKind::Statepoint,
        "stackmap" => RecordKind::Stackmap,
        "patchpoint" => RecordKind::Patchpoint,
        _ => return Err("KIND is statepoint, stackmap or patchpoint".into()),
    };
    Ok((id.map_err(|error| format!("ID: {error}"))?, kind))
}
