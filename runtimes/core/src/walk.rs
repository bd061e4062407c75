//! The one walk loop, for every architecture and runtime.

use crate::cache::Resolved;
use crate::runtime::Target;
use crate::{
    Abi, Address, Arch, Base, Cache, Context, Error, Found, Layout, Memory, Pc, PcKind, Rule, Runtime, Source,
};

/// Signal handlers and stack switches may move the stack pointer any way. A
/// cycle needs such a step in every round, so limiting them bounds the walk.
const MOST_STEPS_DOWN: u32 = 256;

/// A caller whose stack pointer is lower by less than this is on no other stack.
const SMALLEST_STACK: u64 = 4096;

/// One machine frame.
#[derive(Clone, Debug)]
pub struct Frame {
    /// Its program counter and registers.
    pub context: Context,
    /// Its stack pointer. For a caller, that is the value just before the call.
    pub sp: Address,
    /// How the rule that led here was found; `None` for the newest frame.
    pub found: Option<Found>,
    /// The index of the runtime that owns its code.
    pub runtime: Option<usize>,
    next: Result<Resolved, Error>,
}

impl Frame {
    /// The rule that leads to this frame's caller, its origin, and the
    /// convention of the code.
    ///
    /// # Errors
    /// Gives the error with which the walk will end, if there is no rule.
    pub fn rule(&self) -> Result<(&Rule, Found, &'static Abi), Error> {
        let next = self.next.as_ref().map_err(|error| *error)?;
        Ok((&next.rule, next.found, next.abi))
    }
}

/// A walk in progress, from the newest frame to the oldest.
///
/// ```
/// use framecheck_core::{Arch, Cache, Context, Error, Memory, Runtime, Walk};
///
/// fn depth(runtimes: &[&dyn Runtime], memory: &dyn Memory, cache: &mut Cache, top: Context) -> Result<usize, Error> {
///     let mut walk = Walk::new(Arch::X86_64, runtimes, memory, cache, top);
///     let mut frames = 0;
///     while walk.next_frame()?.is_some() {
///         frames += 1;
///     }
///     Ok(frames)
/// }
/// ```
pub struct Walk<'a> {
    arch: Arch,
    target: Target<'a>,
    cache: &'a mut Cache,
    top: Context,
    current: Option<Frame>,
    steps_down: u32,
}

impl<'a> Walk<'a> {
    /// Starts at `top`. Code belongs to the first of `runtimes` that claims it.
    pub fn new(
        arch: Arch,
        runtimes: &'a [&'a dyn Runtime],
        memory: &'a dyn Memory,
        cache: &'a mut Cache,
        top: Context,
    ) -> Self {
        Self { arch, target: Target { runtimes, memory }, cache, top, current: None, steps_down: 0 }
    }

    /// The next older frame, or `None` after the outermost one.
    ///
    /// # Errors
    /// Names why the walk cannot go on. The frames so far still hold.
    pub fn next_frame(&mut self) -> Result<Option<&Frame>, Error> {
        let Some(callee) = &self.current else {
            let top = locate(self.arch.abi(), self.target, self.cache, self.top, None)?;
            return Ok(Some(self.current.insert(top)));
        };
        let next = callee.next.as_ref().map_err(|error| *error)?;
        let memory = self.target.memory;
        let context = match &next.rule {
            Rule::Outermost => None,
            Rule::Layout(layout) => Some(layout.apply(next.abi, memory, &callee.context.registers)?),
            Rule::Expression | Rule::Resume => resume(self.target, next, &callee.context)?,
            Rule::Patched => return Err(Error::Metadata(callee.context.pc.address)),
        };
        let Some(context) = context else { return Ok(None) };
        let caller = locate(next.abi, self.target, self.cache, context, Some((callee.context.pc, next)))?;
        if next.found == Found::Guessed && caller.runtime.is_none() {
            return Err(Error::NoLandmark(callee.context.pc.address));
        }
        if caller.sp <= callee.sp {
            let is_loaded = matches!(
                next.rule,
                Rule::Resume | Rule::Layout(Layout { caller_sp: Source::Memory(..), .. })
            );
            // A function that has switched stacks keeps its way back in another register.
            let has_switched = callee.sp.0 - caller.sp.0 >= SMALLEST_STACK
                && matches!(next.rule, Rule::Layout(Layout { caller_sp: Source::Value(Base::Register(base), _), .. }) if base != next.abi.sp);
            let has_called = callee.context.pc.kind == PcKind::Returned && !is_loaded && !has_switched;
            if has_called || self.steps_down == MOST_STEPS_DOWN {
                return Err(Error::NoProgress(callee.sp));
            }
            self.steps_down += 1;
        }
        Ok(Some(self.current.insert(caller)))
    }
}

fn resume(target: Target<'_>, resolved: &Resolved, frame: &Context) -> Result<Option<Context>, Error> {
    let runtime = target.runtimes.get(resolved.runtime).ok_or(Error::UnknownCode(frame.pc.address))?;
    runtime.resume(target.memory, frame)
}

/// Whether the metadata cannot rule out that a runtime has put `pc` in the place of a return address.
fn may_be_patched(target: Target<'_>, pc: Pc) -> bool {
    let published = target.owner(pc).and_then(|owner| owner.runtime.landmark(target.memory, pc));
    pc.kind == PcKind::Returned && matches!(published, Err(_) | Ok(Some(Rule::Patched)))
}

/// Looks up a frame's owner and rule. `abi` and `callee` are the convention, pc and rule of its callee.
fn locate(
    abi: &Abi,
    target: Target<'_>,
    cache: &mut Cache,
    mut context: Context,
    callee: Option<(Pc, &Resolved)>,
) -> Result<Frame, Error> {
    let (found, callee) = callee.map(|(pc, resolved)| (resolved.found, (pc, resolved.released()))).unzip();
    let mut rule = cache.rule(target, &context, callee);
    if let Ok(patched @ Resolved { rule: Rule::Patched, .. }) = &rule {
        context = resume(target, patched, &context)?.ok_or(Error::Metadata(context.pc.address))?;
        rule = cache.rule(target, &context, callee);
    }
    let (next, runtime) = match rule {
        Ok(resolved) => {
            let runtime = Some(resolved.runtime);
            (Ok(resolved), runtime)
        }
        Err((error @ Error::Unreadable(_), _)) if callee.is_some() && may_be_patched(target, context.pc) => {
            return Err(error);
        }
        Err((error, runtime)) => (Err(error), runtime),
    };
    let own = next.as_ref().map_or(abi, |resolved| resolved.abi);
    let sp = context.registers.get(own.sp).or_else(|_| context.registers.get(abi.sp))?;
    Ok(Frame { context, sp: Address(sp), found, runtime, next })
}
