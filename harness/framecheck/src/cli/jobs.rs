//! Does many runs side by side.

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicUsize, Ordering};

use clap::Args;
use framecheck::Error;
use rayon::prelude::*;

use super::output::progress;

#[derive(Args)]
pub struct Jobs {
    /// How many cases to run at once [default: one for each core]
    #[arg(long, short, value_name = "N")]
    jobs: Option<NonZeroUsize>,
}

impl Jobs {
    /// What `run` makes of each index below `count`. It is given a function to call at each stop.
    pub fn each<T: Send>(
        &self,
        count: usize,
        run: impl Fn(usize, &dyn Fn()) -> Result<T, Error> + Sync,
    ) -> Result<Vec<T>, Error> {
        self.each_while(count, |_| true, run)
    }

    /// The same, in order, until an index is no longer wanted. Some later ones may have run by then.
    pub fn each_while<T: Send>(
        &self,
        count: usize,
        is_wanted: impl Fn(usize) -> bool + Sync,
        run: impl Fn(usize, &dyn Fn()) -> Result<T, Error> + Sync,
    ) -> Result<Vec<T>, Error> {
        let threads = self.jobs.or(std::thread::available_parallelism().ok()).map_or(1, NonZeroUsize::get);
        let pool = rayon::ThreadPoolBuilder::new()
            .num_threads(threads.min(count).max(1))
            .stack_size(8 << 20)
            .build();
        let pool = pool.map_err(|error| Error::Harness(format!("cannot start {threads} jobs: {error}")))?;
        let (bar, done) = (progress(), AtomicUsize::new(0));
        let run_one = |index| {
            let result = run(index, &|| bar.inc(1));
            bar.set_message(format!("({} of {count} runs done)", done.fetch_add(1, Ordering::Relaxed) + 1));
            result.map(|it| (index, it))
        };
        let indices = (0..count).take_while(|index| is_wanted(*index));
        let results: Result<Vec<_>, _> = pool.install(|| indices.par_bridge().map(run_one).collect());
        bar.finish_and_clear();
        let mut results = results?;
        results.sort_by_key(|(index, _)| *index);
        Ok(results.into_iter().map(|(_, result)| result).collect())
    }
}
