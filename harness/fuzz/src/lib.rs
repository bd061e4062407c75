//! What the fuzz targets share. `docs/testing.md` describes them.
//!
//! Each target makes its seeds from the built-in cases when it starts.

mod allocator;
mod input;
mod recorded;
#[path = "../../framecheck/tests/hostile/scene.rs"]
#[expect(dead_code, reason = "only the tests judge frames")]
mod scene;
mod subject;

use std::path::PathBuf;
use std::{env, fs};

use framecheck::find_cases;
use framecheck_synth::Case;

pub use self::input::Input;
pub use self::recorded::{record, record_on_host, replay};
pub use self::scene::View;
pub use self::subject::Subject;

/// The built-in case of this name.
pub fn built_in(name: &str) -> Case {
    find_cases(&[name.into()]).unwrap()[0].parse().unwrap()
}

/// Adds `seeds` to the corpus, which is the first folder on libFuzzer's command line. There is
/// none when one input is being run again.
pub fn sow(kind: &str, seeds: impl IntoIterator<Item = Vec<u8>>) {
    let Some(corpus) = env::args_os().skip(1).map(PathBuf::from).find(|path| path.is_dir()) else { return };
    for (number, seed) in seeds.into_iter().enumerate() {
        fs::write(corpus.join(format!("seed-{kind}-{number}")), seed).unwrap();
    }
}
