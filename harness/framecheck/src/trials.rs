//! Grades an unwinder in its own crate's `cargo test`.

use std::path::Path;
use std::sync::Arc;

use framecheck_recording::Arch;
use framecheck_synth::{Case, DIALECTS, Dialect};
use framecheck_trace::Stepper;
use libtest_mimic::{Arguments, Failed, Trial};

use crate::unwinder::Unwinder;
use crate::{CaseFile, Error, Expectations, Job, Outcome, built_in_cases, report, run_case};

type Make = dyn Fn() -> Box<dyn Unwinder> + Send + Sync;

/// A test for each case, architecture and dialect, named as in `x86_64::llvm@19::frames/leaf`.
pub struct Trials {
    make: Arc<Make>,
    cases: Vec<CaseFile>,
    dialects: Vec<&'static Dialect>,
    expectations: Option<Arc<Expectations>>,
}

impl Trials {
    /// The built-in cases, in every dialect and on every architecture that the unwinder claims.
    /// Each trial gets an unwinder of its own from `make`.
    pub fn new<U: Unwinder + 'static>(make: impl Fn() -> U + Send + Sync + 'static) -> Self {
        let make = Arc::new(move || Box::new(make()) as _);
        Self { make, cases: built_in_cases(), dialects: DIALECTS.iter().collect(), expectations: None }
    }

    /// Keeps only these runtimes, each given as `--runtime` takes it.
    ///
    /// # Errors
    /// Fails if one is unknown.
    pub fn runtimes(self, names: &[&str]) -> Result<Self, Error> {
        let dialects = names.iter().map(|name| dialects_named(name)).collect::<Result<Vec<_>, _>>()?;
        Ok(Self { dialects: dialects.concat(), ..self })
    }

    /// Takes these cases instead; see [`find_cases`](crate::find_cases).
    #[must_use]
    pub fn cases(self, cases: Vec<CaseFile>) -> Self {
        Self { cases, ..self }
    }

    /// Expects the failures that the file at `path` lists. If `FRAMECHECK_UPDATE` is set, each
    /// trial first rewrites its own part of that file.
    ///
    /// # Errors
    /// Fails if the file is unreadable or has a mistake.
    pub fn expect(self, path: impl AsRef<Path>) -> Result<Self, Error> {
        let read = if is_updating() { Expectations::read_or_begin } else { Expectations::read };
        Ok(Self { expectations: Some(read(path.as_ref())?.into()), ..self })
    }

    /// The trials. Those of an architecture whose emulator is missing are marked as ignored.
    ///
    /// # Errors
    /// Fails if a case has a mistake.
    pub fn list(&self) -> Result<Vec<Trial>, Error> {
        let cases = self.cases.iter().map(|file| Ok((file.name.clone(), Arc::new(file.parse()?))));
        let (cases, mut trials) = (cases.collect::<Result<Vec<_>, Error>>()?, Vec::new());
        for arch in (self.make)().claims().arches {
            let is_ignored = Stepper::best_for(arch).is_err();
            for &dialect in &self.dialects {
                for (name, case) in cases.iter().filter(|(_, case)| dialect.obstacle(case).is_none()) {
                    let (name, case) = (name.clone(), case.clone());
                    let (title, make, expectations) =
                        (format!("{arch}::{dialect}::{name}"), self.make.clone(), self.expectations.clone());
                    let test =
                        move || judge(run(&name, &case, arch, dialect, &*make)?, expectations.as_deref());
                    trials.push(Trial::test(title, test).with_ignored_flag(is_ignored));
                }
            }
        }
        Ok(trials)
    }

    /// Runs them as the test harness would, and exits.
    ///
    /// # Errors
    /// As [`Trials::list`].
    pub fn main(&self) -> Result<(), Error> {
        libtest_mimic::run(&Arguments::from_args(), self.list()?).exit()
    }
}

/// The dialects of the runtime `name`, or the one that is `name@version`.
///
/// # Errors
/// Lists them all, if there is none.
pub fn dialects_named(name: &str) -> Result<Vec<&'static Dialect>, Error> {
    let found: Vec<_> = DIALECTS.iter().filter(|it| name == it.runtime || name == it.to_string()).collect();
    let all: Vec<_> = DIALECTS.iter().map(Dialect::to_string).collect();
    Some(found)
        .filter(|found| !found.is_empty())
        .ok_or_else(|| Error::Input(format!("expected one of: {}", all.join(", "))))
}

fn is_updating() -> bool {
    std::env::var_os("FRAMECHECK_UPDATE").is_some()
}

fn run(
    name: &str,
    case: &Case,
    arch: Arch,
    dialect: &'static Dialect,
    make: &Make,
) -> Result<Vec<Outcome>, Error> {
    Ok(run_case(Job { name, case, arch, dialect, detailed: false }, &mut [make()], &|| {})?.outcomes)
}

fn judge(mut outcomes: Vec<Outcome>, expectations: Option<&Expectations>) -> Result<(), Failed> {
    let updated = expectations.filter(|_| is_updating()).map(|it| it.update(&outcomes)).transpose()?;
    let expectations = updated.as_ref().or(expectations);
    outcomes.iter_mut().for_each(|outcome| expectations.into_iter().for_each(|it| it.apply(outcome)));
    match outcomes.iter().find(|outcome| !outcome.passed()) {
        Some(failed) => {
            let first = failed
                .new_failures()
                .next()
                .map(|it| report::failure(failed, it, &|_, _| "cargo test".into()).to_string());
            Err(format!("{}{}", first.unwrap_or_default(), report::problems(failed)).into())
        }
        None if outcomes.iter().any(Outcome::judged_any) => Ok(()),
        None => Err("no stop was judged".into()),
    }
}
