//! Verdicts, and their totals as the JSON has them.

use std::collections::{BTreeMap, HashSet};
use std::fmt;

use framecheck_recording::Arch;
use serde::{Deserialize, Serialize};

use crate::printable;
use crate::unwinder::About;

/// A verdict on the machine frames of one stop.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    /// The unwinder does not claim to handle this stop.
    Unclaimed,
    /// Every frame's pc and sp is right, and the stack is whole.
    Exact,
    /// The truth cannot tell.
    Unknown,
    /// A true prefix, and the unwinder said that it stopped early.
    Truncated,
    /// A frame is wrong, or a short stack was reported as whole.
    Wrong,
    /// The unwinder gave no answer in time.
    Timeout,
    /// The unwinder crashed.
    Crash,
}

impl Verdict {
    /// Whether it makes a run fail.
    pub fn is_failure(self) -> bool {
        self >= Self::Truncated
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// What a verdict is about.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Aspect {
    /// Machine frames.
    #[default]
    Frames,
    /// Logical frames.
    Inlined,
    /// The values that safepoints record.
    Values,
}

impl Aspect {
    /// `verdict`, and what it is about unless that is the usual.
    pub fn qualify(self, verdict: Verdict) -> String {
        if self == Self::Frames { verdict.to_string() } else { format!("{verdict} ({self})") }
    }
}

impl fmt::Display for Aspect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// Stops by their verdict on machine frames.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each is named for its verdict")]
pub struct FrameCounts {
    pub exact: u64,
    pub truncated: u64,
    pub wrong: u64,
    pub crash: u64,
    pub timeout: u64,
    pub unknown: u64,
    pub unclaimed: u64,
}

impl FrameCounts {
    pub(crate) fn add(&mut self, verdict: Verdict, stops: u64) {
        *match verdict {
            Verdict::Exact => &mut self.exact,
            Verdict::Unknown => &mut self.unknown,
            Verdict::Truncated => &mut self.truncated,
            Verdict::Wrong => &mut self.wrong,
            Verdict::Crash => &mut self.crash,
            Verdict::Timeout => &mut self.timeout,
            Verdict::Unclaimed => &mut self.unclaimed,
        } += stops;
    }

    /// Each count with its name.
    pub fn named(&self) -> [(&'static str, u64); 7] {
        let Self { exact, truncated, wrong, crash, timeout, unknown, unclaimed } = *self;
        [
            ("exact", exact),
            ("truncated", truncated),
            ("wrong", wrong),
            ("crash", crash),
            ("timeout", timeout),
            ("unknown", unknown),
            ("unclaimed", unclaimed),
        ]
    }

    /// The stops that make a run fail.
    pub fn failed(&self) -> u64 {
        self.truncated + self.wrong + self.crash + self.timeout
    }
}

/// Stops by their verdict on inlined frames, or on recorded values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogicalCounts {
    /// Right in every frame for which the format carries them.
    pub exact: u64,
    /// Wrong in some such frame.
    pub wrong: u64,
    /// There is no such frame, or nothing to compare.
    pub unjudged: u64,
}

impl LogicalCounts {
    pub(crate) fn add(&mut self, is_exact: Option<bool>) {
        *match is_exact {
            Some(true) => &mut self.exact,
            Some(false) => &mut self.wrong,
            None => &mut self.unjudged,
        } += 1;
    }

    /// Each count with its name.
    pub fn named(&self) -> [(&'static str, u64); 3] {
        [("exact", self.exact), ("wrong", self.wrong), ("unjudged", self.unjudged)]
    }
}

/// The stops in one file's code, or in one kind of a runtime's generated code.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ModuleCounts {
    /// The file's name, or the kind in square brackets.
    pub module: String,
    /// How many there were.
    pub stops: u64,
    /// Their verdicts.
    pub frames: FrameCounts,
}

/// The stops at one instruction that failed in one way.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    /// The instruction, as `function+0x1c`.
    pub at: String,
    /// Its disassembly.
    pub instruction: String,
    /// What was judged.
    pub aspect: Aspect,
    /// The verdict.
    pub verdict: Verdict,
    /// How many stops had it.
    pub stops: u64,
    /// The number of the first, from 1. The rest of this describes that stop.
    pub first_stop: u64,
    /// If an expectation file lists it: the reason that is given there, which may be empty.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expected: Option<String>,
    /// The instructions around it, as place and disassembly.
    #[serde(skip)]
    pub context: Vec<(String, String)>,
    /// Both sides, from a little before their first difference.
    #[serde(skip)]
    pub comparison: Comparison,
}

impl Failure {
    /// What an expectation file calls its instruction.
    pub fn label(&self) -> &str {
        label(&self.at)
    }
}

/// A bare address differs from run to run, so all code without a name or a file has one label.
pub(super) fn label(place: &str) -> &str {
    if place.contains('+') { place } else { "(unnamed)" }
}

/// Expected and actual items, ready to print side by side.
#[derive(Clone, Debug, Default)]
pub struct Comparison {
    /// How many equal items are left out before these.
    pub skipped: usize,
    /// What the truth says.
    pub expected: Vec<String>,
    /// What the unwinder said.
    pub actual: Vec<String>,
    /// The index in both of the first difference.
    pub differs_at: usize,
}

/// What one unwinder did on one program.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outcome {
    /// The case's name, or the real program's.
    pub case: String,
    /// The instruction set.
    pub arch: Arch,
    /// The runtime.
    pub runtime: String,
    /// Its version, or `unknown`.
    pub version: String,
    /// The unwinder's name.
    pub unwinder: String,
    /// Its version and what it was given, if it is somebody else's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub about: Option<About>,
    /// How many stops there were. Each group of counts adds up to this.
    pub stops: u64,
    /// Verdicts on machine frames.
    pub frames: FrameCounts,
    /// Verdicts on inlined frames.
    pub inlined: LogicalCounts,
    /// Verdicts on the values that safepoints record.
    pub values: LogicalCounts,
    /// Exact stops whose oldest frames were never seen to return.
    pub partial: u64,
    /// Unknown stops at which the unwinder read memory that a recording lacks.
    #[serde(default)]
    pub unsaved: u64,
    /// Stops at which two stacks were accepted.
    pub handover: u64,
    /// How often the stack changed other than by a plain call or return, by kind.
    pub events: BTreeMap<String, u64>,
    /// Distinct instructions, each by its worst verdict on machine frames.
    pub instructions: FrameCounts,
    /// The stops by the file that they were in.
    pub modules: Vec<ModuleCounts>,
    /// The lines of the case whose `expect` does not hold.
    pub unmet_expects: Vec<u32>,
    /// The worst first.
    pub failures: Vec<Failure>,
    /// The failures that an expectation file lists, and that did not happen.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unexpected_passes: Vec<String>,
    /// It is of a real program.
    #[serde(default)]
    pub traced: bool,
    /// For a real program, the labels of the instructions that ran. They are not saved.
    #[serde(skip)]
    pub stepped: HashSet<String>,
}

impl Outcome {
    /// Its runtime, with the version if that is known.
    pub fn dialect(&self) -> String {
        if self.version == "unknown" {
            self.runtime.clone()
        } else {
            format!("{}@{}", self.runtime, self.version)
        }
    }

    /// Its architecture, dialect and unwinder.
    pub fn cell(&self) -> String {
        printable(&format!("{} {} {}", self.arch, self.dialect(), self.unwinder))
    }

    /// Its case and its cell.
    pub fn title(&self) -> String {
        format!("{} [{}]", printable(&self.case), self.cell())
    }

    /// The failures that no expectation file lists.
    pub fn new_failures(&self) -> impl Iterator<Item = &Failure> {
        self.failures.iter().filter(|failure| failure.expected.is_none())
    }

    /// Whether every judged stop was exact or as expected, and every `expect` held.
    pub fn passed(&self) -> bool {
        let expected: u64 = self.failures.iter().filter(|it| it.expected.is_some()).map(|it| it.stops).sum();
        self.frames.failed() + self.inlined.wrong + self.values.wrong == expected
            && self.unmet_expects.is_empty()
            && self.unexpected_passes.is_empty()
    }

    /// Whether any stop could be judged.
    pub fn judged_any(&self) -> bool {
        self.frames.exact + self.frames.failed() + self.inlined.exact + self.inlined.wrong > 0
    }
}
