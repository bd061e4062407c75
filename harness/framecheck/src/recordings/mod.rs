//! Saves runs, grades them again, and exports their stops.
//!
//! A recording holds all that the [judge](crate::judge) was given, and no verdict. So a replay
//! goes through the same judge as a live run, and needs neither a dialect nor a stepper.

mod export;
mod record;
mod replay;
mod truth;
mod wanted;

pub use self::export::{Expected, ExpectedFrame, Exported};
pub use self::record::{Recorder, Track};
pub use self::replay::{RecordedRun, Recording};
