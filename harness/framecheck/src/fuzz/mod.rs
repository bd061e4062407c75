//! Grades unwinders on random cases, and shrinks those that fail.

mod shrink;

use framecheck_recording::Arch;
use framecheck_synth::random::Generator;
use framecheck_synth::{Case, Dialect};

use crate::unwinder::Unwinder;
use crate::{Error, Job, Outcome, run_case};

/// Makes the unwinders for one run.
pub type Unwinders<'a> = dyn Fn() -> Result<Vec<Box<dyn Unwinder>>, Error> + Sync + 'a;

/// The random cases of one seed. They go to each runtime in turn, and there to each version.
pub struct Fuzzer {
    seed: u64,
    generators: Vec<(&'static Dialect, Generator)>,
}

impl Fuzzer {
    /// Makes one.
    ///
    /// # Panics
    /// There must be a dialect.
    pub fn new(seed: u64, dialects: &[&'static Dialect]) -> Self {
        assert!(!dialects.is_empty());
        Self {
            seed,
            generators: dialects.iter().map(|dialect| (*dialect, Generator::new(dialect))).collect(),
        }
    }

    fn generator(&self, number: u64) -> &(&'static Dialect, Generator) {
        let runtimes = Vec::from_iter(self.generators.chunk_by(|a, b| a.0.runtime == b.0.runtime));
        let (round, turn) = ((number - 1) / runtimes.len() as u64, (number - 1) % runtimes.len() as u64);
        let versions = runtimes[turn as usize];
        &versions[(round % versions.len() as u64) as usize]
    }

    /// The dialect of the case with this `number`, counted from 1.
    pub fn dialect(&self, number: u64) -> &'static Dialect {
        self.generator(number).0
    }

    /// Its name in results.
    pub fn name(&self, number: u64) -> String {
        format!("fuzz-{}-{number}", self.seed)
    }

    /// Runs it, and returns an outcome for each unwinder.
    ///
    /// # Errors
    /// As [`run_case`].
    pub fn run(
        &self,
        number: u64,
        arch: Arch,
        unwinders: &Unwinders<'_>,
        on_stop: &dyn Fn(),
    ) -> Result<Vec<Outcome>, Error> {
        let (dialect, generator) = self.generator(number);
        let job = Job {
            name: &self.name(number),
            case: &generator.case(self.seed, number).0,
            arch,
            dialect,
            detailed: false,
        };
        Ok(run_case(job, &mut unwinders()?, on_stop)?.outcomes)
    }

    /// The text of a small case that is like that one, and whose result `is_failure` too.
    pub fn shrink(
        &self,
        number: u64,
        arch: Arch,
        unwinders: &Unwinders<'_>,
        is_failure: impl Fn(&Result<Vec<Outcome>, Error>) -> bool,
    ) -> String {
        let ((dialect, generator), name) = (self.generator(number), self.name(number));
        shrink::shrink(generator.case(self.seed, number).1, &mut |text| {
            let Some(case) = Case::parse(&name, text).ok().filter(|case| dialect.obstacle(case).is_none())
            else {
                return false;
            };
            let job = Job { name: &name, case: &case, arch, dialect, detailed: false };
            is_failure(
                &unwinders().and_then(|mut unwinders| Ok(run_case(job, &mut unwinders, &|| {})?.outcomes)),
            )
        })
    }
}
