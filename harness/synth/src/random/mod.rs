//! Random cases, over the whole language.
//!
//! Each uses a random part of what its dialect can express, so that rare combinations come up
//! often. The draft need not be valid: whatever the parser or the dialect points at is taken out.

mod draft;
mod tree;

use rand::rngs::Xoshiro256PlusPlus;
use rand::{Rng, SeedableRng};

use self::draft::{Abilities, Draft};
pub use self::tree::{Node, text};
use crate::linked::guest;
use crate::{Case, Dialect};

/// A draft with more mistakes than this is dropped.
const MOST_REPAIRS: usize = 8;

/// Makes cases for one dialect.
pub struct Generator {
    dialect: &'static Dialect,
    /// Those of that dialect, and then of each other runtime's.
    abilities: [Abilities; 4],
}

impl Generator {
    /// Finds out what `dialect` can express.
    pub fn new(dialect: &'static Dialect) -> Self {
        let abilities = [dialect, guest(dialect, 1), guest(dialect, 2), guest(dialect, 3)].map(Abilities::of);
        Self { dialect, abilities }
    }

    /// The case with this `number` among those of `seed`, and its tree. It is the same on every
    /// host and for every architecture.
    pub fn case(&self, seed: u64, number: u64) -> (Case, Vec<Node>) {
        let first = Xoshiro256PlusPlus::seed_from_u64(seed).next_u64();
        let mut random = Xoshiro256PlusPlus::seed_from_u64(first ^ number);
        loop {
            let (mut nodes, most_steps) = Draft::write(&mut random, &self.abilities);
            for _ in 0..=MOST_REPAIRS {
                let parsed = Case::parse("random", &text(&nodes, false));
                match parsed.and_then(|case| self.dialect.obstacle(&case).map_or(Ok(case), Err)) {
                    Ok(case) if case.steps <= most_steps => return (case, nodes),
                    Err(error) if tree::remove_line(&mut nodes, error.line).is_ok() => {}
                    _ => break,
                }
            }
        }
    }
}
