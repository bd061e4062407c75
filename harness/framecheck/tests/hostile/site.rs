//! The core at one scene, and what its answers there are held to.

use std::fmt::{self, Display};
use std::panic::{AssertUnwindSafe, catch_unwind};

use framecheck::unwinder::{Answer, Core, End, Unwinder};
use framecheck_recording::{Frame, Image};

use crate::scene::{Scene, View};
use crate::support::runner;

/// Some stops of one case.
pub struct Run {
    pub name: String,
    pub image: Image,
    pub scenes: Vec<Scene>,
    /// Every fault is to be tried, and not a sample.
    pub is_exhaustive: bool,
}

impl Run {
    pub fn sites(&self) -> impl Iterator<Item = Site<'_>> {
        self.scenes.iter().enumerate().map(|(number, scene)| {
            let (mut core, view) = (Core::default(), scene.view());
            core.attach(&view.stop()).unwrap();
            // PyPy's adapter finds its codemap in the first walk.
            core.unwind(&view.stop());
            let whole = core.unwind(&view.stop());
            let site = Site { run: self, scene, number, core, whole };
            assert!(site.is_exact(&site.whole), "{site}, with no damage: {:x?}", site.whole);
            site
        })
    }
}

/// A scene, with a core that has attached to it and walked it.
pub struct Site<'a> {
    pub run: &'a Run,
    pub scene: &'a Scene,
    /// Its place in the run.
    pub number: usize,
    pub core: Core,
    /// The answer with no damage.
    pub whole: Answer,
}

impl<'a> Site<'a> {
    /// Walks `view`, with the rules that are cached. No image has a stack or a cycle that could
    /// give as many frames as the harness cuts a walk off at.
    pub fn walk(&mut self, view: &View<'_>, fault: impl Display) -> Answer {
        let answer = catch_unwind(AssertUnwindSafe(|| self.core.unwind(&view.stop())));
        let answer = answer.unwrap_or_else(|_| panic!("{self}, {fault}: the core panicked or hung"));
        let functions = answer.logical.as_ref().and_then(|it| it.path.as_ref()).map_or(0, Vec::len);
        assert!(answer.frames.len().max(functions) < 1 << 20, "{self}, {fault}: the stack has no end");
        answer
    }

    /// Walks it with no rule cached.
    pub fn walk_cold(&mut self, view: &View<'_>, fault: impl Display) -> Answer {
        self.core.forget();
        self.walk(view, fault)
    }

    /// Attaches a new core to `view`, and walks it unless that fails.
    pub fn start_afresh(&mut self, view: &View<'_>, fault: impl Display) -> Option<Answer> {
        self.core = Core::default();
        let attached = catch_unwind(AssertUnwindSafe(|| self.core.attach(&view.stop())));
        attached.unwrap_or_else(|_| panic!("{self}, {fault}: attaching panicked or hung")).ok()?;
        Some(self.walk(view, fault))
    }

    /// Whether it is the one scene of its run that is taken for having the most frames.
    pub fn is_deepest(&self) -> bool {
        let deepest = self.run.scenes.iter().max_by_key(|scene| scene.frames.len());
        deepest.is_some_and(|scene| std::ptr::eq(scene, self.scene))
    }

    /// A view with no damage, after a walk with no rule cached.
    pub fn survey(&mut self) -> View<'a> {
        let view = self.scene.view();
        self.walk_cold(&view, "with no damage");
        view
    }

    fn is_prefix(&self, frames: &[Frame]) -> bool {
        let fits = |(index, (given, truth)): (usize, (&Frame, &Frame))| {
            given.pc == truth.pc && (given.sp == truth.sp || self.scene.own_sp == Some((index, given.sp)))
        };
        frames.len() <= self.scene.frames.len() && frames.iter().zip(&self.scene.frames).enumerate().all(fits)
    }

    pub fn is_exact(&self, answer: &Answer) -> bool {
        answer.end == End::Outermost
            && answer.frames.len() == self.scene.frames.len()
            && self.is_prefix(&answer.frames)
    }

    /// Checks that `answer` is exact or truncated, and returns whether it is truncated.
    pub fn expect_not_wrong(&self, answer: &Answer, fault: impl Display) -> bool {
        let is_truncated = matches!(answer.end, End::Stopped(_)) && self.is_prefix(&answer.frames);
        let (given, truth) = ((&answer.frames, &answer.end), &self.scene.frames);
        assert!(is_truncated || self.is_exact(answer), "{self}, {fault}:\n{given:x?}, not\n{truth:x?}");
        is_truncated
    }

    /// Checks that nothing of `fault` has stayed in the core, in machine frames or in logical ones.
    pub fn expect_recovery(&mut self, fault: impl Display) {
        let answer = self.walk(&self.scene.view(), &fault);
        let is_same = self.is_exact(&answer) && answer.logical == self.whole.logical;
        assert!(is_same, "{self}, whole again after {fault}:\n{answer:x?}, not\n{:x?}", self.whole);
    }

    /// All of `faults` in an exhaustive run. Otherwise about `most`, evenly spaced, and others at
    /// the next site.
    pub fn some<T>(&self, most: usize, faults: impl IntoIterator<Item = T>) -> Vec<T> {
        let faults = Vec::from_iter(faults);
        let most = if runner().is_some() { most / 4 } else { most };
        let step = if self.run.is_exhaustive { 1 } else { (faults.len() / most) | 1 };
        faults.into_iter().skip(self.number % step).step_by(step).collect()
    }
}

impl Display for Site<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {:#x}", self.run.name, self.scene.registers.pc)
    }
}
