//! Follows the call path of an image whose interpreted functions belong to no machine frame.
//!
//! An activation outlives its machine frames: between a failing guard and the interpreter it
//! has none. So each is kept here, at the last instruction of its own that has run.

use framecheck_recording::{Activation, CallPath};
use framecheck_synth::{Change, Note, Position, Role, Witness};

/// One call of a `fn`.
#[derive(Default)]
struct Call {
    /// Its [`Position::id`], or 0 if it is native.
    function: u64,
    /// Where it is, the most deeply inlined first. It is empty until its own code runs.
    positions: Vec<Position>,
    /// How many of those, from the first on, the metadata lacks.
    uncarried: usize,
    /// Whether the shadow stack has an entry for it, and whether it is in code with a codemap.
    is_linked: bool,
    is_mapped: bool,
    has_finished: bool,
    /// It has taken over from a function that is inlined in its caller, and that stands for it.
    continues: bool,
}

impl Call {
    /// Whether it has finished, and only its epilogue is left.
    fn is_leaving(&self) -> bool {
        self.has_finished && !self.is_linked
    }

    /// Its functions, newest first. `number` is its own.
    fn activations(&self, number: usize) -> impl Iterator<Item = Activation> {
        let activation = move |function, is_carried: bool| Activation {
            function,
            uncarried: (!is_carried).then_some(number),
        };
        let inlined = self.positions.split_last().map_or(&[][..], |(_, inlined)| inlined);
        let inlined =
            inlined.iter().enumerate().map(move |(index, it)| activation(it.id, index >= self.uncarried));
        let has_started = !self.continues && (self.is_linked || !self.positions.is_empty());
        inlined.chain(has_started.then(|| activation(self.function, self.is_linked || self.is_mapped)))
    }
}

#[derive(Default)]
pub(super) struct Activations {
    /// Oldest first.
    calls: Vec<Call>,
    /// What the previous instruction has done.
    change: Option<Change>,
}

impl Activations {
    /// Moves on to the instruction `note`. `is_generated` says that it is not the library's.
    pub fn observe(&mut self, witness: &Witness, note: &Note, is_generated: bool) {
        let change = if let Role::Changes(change) = note.role { Some(change) } else { None };
        if let Some(done) = std::mem::replace(&mut self.change, change) {
            self.apply(done);
        }
        let mut positions = witness.positions(note).peekable();
        if let (Some(call), Some(_)) = (self.calls.last_mut(), positions.peek()) {
            call.positions.clear();
            call.positions.extend(positions);
            (call.uncarried, call.is_mapped) = (note.uncarried.into(), is_generated);
            call.has_finished |= change == Some(Change::Finishes);
        }
    }

    fn apply(&mut self, change: Change) {
        match (change, self.calls.last_mut()) {
            (Change::Calls(function) | Change::Continues(function), _) => {
                let continues = matches!(change, Change::Continues(_));
                self.calls.push(Call { function: function.into(), continues, ..Call::default() })
            }
            (Change::Links, Some(call)) => call.is_linked = true,
            (Change::Unlinks, _) => drop(self.calls.pop()),
            (Change::Leaves, Some(call)) if call.is_leaving() => drop(self.calls.pop()),
            (Change::Leaves, Some(call)) => (call.uncarried, call.is_mapped) = (call.positions.len(), false),
            (Change::Finishes, _) | (_, None) => {}
        }
    }

    /// Every logical frame, native ones included, newest first.
    pub fn positions(&self) -> impl Iterator<Item = Position> {
        let taken_over = std::iter::once(false).chain(self.calls.iter().rev().map(|call| call.continues));
        (self.calls.iter().rev().zip(taken_over))
            .flat_map(|(call, is_taken_over)| call.positions.iter().skip(is_taken_over.into()).copied())
    }

    pub fn path(&self) -> CallPath {
        let managed = || self.calls.iter().enumerate().rev().filter(|(_, call)| call.function != 0);
        let running = managed().filter(|(_, call)| !call.is_leaving());
        CallPath {
            activations: running.flat_map(|(number, call)| call.activations(number)).collect(),
            leaving: managed()
                .next()
                .filter(|(_, call)| call.is_leaving() && !call.continues)
                .map(|(_, call)| call.function),
            ..CallPath::default()
        }
    }
}
