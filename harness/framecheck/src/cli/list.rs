//! `framecheck list`.

use clap::{Args, ValueEnum};
use framecheck::unwinder::{MUTANTS, PEERS, Profiler, UNWINDERS};
use framecheck::{Error, built_in_cases};
use framecheck_recording::Arch;
use framecheck_synth::{DIALECTS, Dialect};

use super::output::print;

#[derive(Args)]
pub struct List {
    what: What,
}

#[derive(Clone, Copy, ValueEnum)]
enum What {
    Cases,
    Runtimes,
    Unwinders,
}

impl List {
    pub fn execute(self) -> Result<(), Error> {
        let rows: Vec<(String, String)> = match self.what {
            What::Cases => built_in_cases().iter().map(|case| (case.name.clone(), case.summary())).collect(),
            What::Runtimes => DIALECTS.chunk_by(|a, b| a.runtime == b.runtime).map(runtime).collect(),
            What::Unwinders => {
                let own = UNWINDERS.iter().map(|it| (it.name, it.summary));
                let all = own.chain(PEERS.iter().map(|it| (it.name, it.summary))).chain(Profiler::LISTED);
                let all = all.chain(MUTANTS.iter().map(|it| (it.name, it.summary)));
                all.map(|(name, summary)| (name.into(), summary.into())).collect()
            }
        };
        let width = rows.iter().map(|(name, _)| name.len()).max().unwrap_or(0);
        print(rows.iter().map(|(name, summary)| format!("{name:width$}  {summary}\n")).collect::<String>())
    }
}

fn runtime(versions: &[Dialect]) -> (String, String) {
    let newest = &versions[versions.len() - 1];
    let versions: Vec<_> = versions.iter().map(Dialect::to_string).collect();
    let labels = Arch::ALL.map(|arch| format!("{arch}: {}", newest.label(arch)));
    (newest.runtime.into(), format!("{}; {} ({})", versions.join(", "), newest.summary, labels.join(", ")))
}
