//! Options that several commands share.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::OnceLock;
use std::time::Duration;

use clap::Args;
use clap::builder::PossibleValuesParser;
use framecheck::unwinder::{MUTANTS, Mutant, PEERS, Peer, PlugIn, Profiler, Registered, UNWINDERS, Unwinder};
use framecheck::{Error, Outcome, dialects_named};
use framecheck_recording::{Arch, RecordKind};
use framecheck_synth::{DIALECTS, Dialect};
use framecheck_trace::Stepper;

/// The dialects that one `--runtime` names.
type Named = Vec<&'static Dialect>;

/// Which architectures and dialects to run.
#[derive(Args)]
pub struct Cells {
    /// The instruction set
    #[arg(long, default_value = Arch::HOST.name(), value_parser = PossibleValuesParser::new(Arch::ALL.map(Arch::name).into_iter().chain(["all"])))]
    arch: String,
    /// A runtime, or one version of it (repeatable) [default: all]
    #[arg(long, value_name = "NAME[@VERSION]", value_parser = dialects_named)]
    runtime: Vec<Named>,
}

impl Cells {
    /// Fails at once if one of them cannot run here.
    pub fn chosen(&self) -> Result<Vec<(Arch, &'static Dialect)>, Error> {
        let arches = Arch::ALL.into_iter().filter(|arch| self.arch == "all" || self.arch == arch.name());
        arches.clone().try_for_each(|arch| Stepper::best_for(arch).map(drop))?;
        let wanted = |dialect: &&Dialect| {
            self.runtime.is_empty() || self.runtime.iter().flatten().any(|it| std::ptr::eq(*it, *dialect))
        };
        Ok(arches
            .flat_map(|arch| DIALECTS.iter().filter(wanted).map(move |dialect| (arch, dialect)))
            .collect())
    }
}

/// An unwinder, as `--unwinder` names it.
#[derive(Clone)]
pub enum Choice {
    BuiltIn(&'static Registered),
    Mutant(&'static Mutant),
    Peer(&'static Peer),
    Profiler(Profiler),
    Command(String),
}

impl FromStr for Choice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Some(profiler) = Profiler::named(text) {
            return Ok(Self::Profiler(profiler));
        }
        if text.starts_with("mutant:") {
            let mutant = MUTANTS.iter().find(|mutant| mutant.name == text).map(Self::Mutant);
            return mutant.ok_or_else(|| "no such mutant; `framecheck list unwinders` names them".into());
        }
        let built_in = UNWINDERS.iter().find(|unwinder| unwinder.name == text).map(Self::BuiltIn);
        let known = built_in.or(PEERS.iter().find(|peer| peer.name == text).map(Self::Peer));
        known.or_else(|| Some(Self::Command(text.strip_prefix("exec:")?.into()))).ok_or_else(|| {
            let names: Vec<_> =
                UNWINDERS.iter().map(|it| it.name).chain(PEERS.iter().map(|it| it.name)).collect();
            let profilers = Profiler::LISTED.map(|(name, _)| name).join(", ");
            format!("expected one of: {}, {profilers}, mutant:NAME, exec:COMMAND", names.join(", "))
        })
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::BuiltIn(unwinder) => f.write_str(unwinder.name),
            Self::Mutant(mutant) => f.write_str(mutant.name),
            Self::Peer(peer) => f.write_str(peer.name),
            Self::Profiler(profiler) => profiler.fmt(f),
            Self::Command(command) => write!(f, "exec:{command}"),
        }
    }
}

fn this_program() -> Result<PathBuf, Error> {
    std::env::current_exe()
        .map_err(|error| Error::Harness(format!("cannot find framecheck's own file: {error}")))
}

pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.0..=1e6).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected a number from 0 to 1000000")
}

/// Whom to grade.
#[derive(Args)]
pub struct Grading {
    /// An unwinder from `list unwinders`, or exec:COMMAND for a plug-in (repeatable)
    #[arg(long, value_name = "NAME", default_value = "core")]
    unwinder: Vec<Choice>,
    /// The time that a plug-in or a profiler may take for one stop
    #[arg(long, value_name = "SECONDS", default_value = "10", value_parser = seconds)]
    timeout: Duration,
    /// How each unwinder that has been made was chosen, by its own name.
    #[arg(skip)]
    chosen: OnceLock<Vec<(String, String)>>,
}

impl Grading {
    /// A new instance of each chosen unwinder.
    pub fn unwinders(&self) -> Result<Vec<Box<dyn Unwinder>>, Error> {
        let (mut unwinders, mut chosen) = (Vec::new(), Vec::<(String, String)>::new());
        for choice in &self.unwinder {
            if chosen.iter().any(|(_, other)| *other == choice.to_string()) {
                continue;
            }
            let unwinder = match choice {
                Choice::BuiltIn(unwinder) => (unwinder.make)(),
                Choice::Mutant(mutant) => mutant.make(),
                Choice::Peer(peer) => peer.start(&this_program()?, self.timeout)?,
                Choice::Profiler(profiler) => profiler.start(self.timeout)?,
                Choice::Command(command) => Box::new(PlugIn::start(command, self.timeout)?),
            };
            if let Some((name, other)) = chosen.iter().find(|(name, _)| name == unwinder.name()) {
                return Err(Error::Input(format!("`{other}` and `{choice}` are both named {name}")));
            }
            chosen.push((unwinder.name().into(), choice.to_string()));
            unwinders.push(unwinder);
        }
        self.chosen.get_or_init(|| chosen);
        Ok(unwinders)
    }

    /// What `--unwinder` has been given.
    pub fn choices(&self) -> impl Iterator<Item = String> {
        self.unwinder.iter().map(Choice::to_string)
    }

    /// What `--unwinder` takes for the one that `outcome` is of.
    pub fn argument(&self, outcome: &Outcome) -> &str {
        let mut chosen = self.chosen.get().into_iter().flatten();
        chosen.find(|(name, _)| *name == outcome.unwinder).map_or("", |(_, choice)| choice)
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
