//! Writes one stop of a recording as a core file, with the files that it needs and its true frames.

use std::collections::HashSet;
use std::io;
use std::path::Path;

use framecheck_recording::file::{StopReader, damaged};
use framecheck_recording::{Arch, Frame, Latest, Module, core_file, linked_program, with_link_map};
use framecheck_trace::{Base, Confirmed, Handover, Stack};
use serde::Serialize;

use super::replay::{Known, RecordedRun, Recording};
use super::truth::{Decoder, Told};
use crate::judge::scope_text;
use crate::names::{Names, follows_call};
use crate::unwinder::Scope;
use crate::{Error, Output};

const FORMAT: u32 = 1;
const COMPANION: &str = "companion";
const FILES: &str = "files";
/// Linux allows 255 bytes, and a number may be added.
const LONGEST_NAME: usize = 200;

/// One true machine frame.
#[derive(Clone, Debug, Serialize)]
pub struct ExpectedFrame {
    /// In hexadecimal.
    pub pc: String,
    /// In hexadecimal.
    pub sp: String,
    /// As `function+0x1c`.
    pub at: String,
    /// Its logical frames as `name:line`, the most deeply inlined first, if the format carries them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub inlined: Vec<String>,
}

/// The truth at an exported stop, as [`Exported::EXPECTED`] has it.
#[derive(Clone, Debug, Serialize)]
pub struct Expected {
    format: u32,
    case: String,
    arch: Arch,
    runtime: String,
    version: String,
    stop: u64,
    /// Newest first.
    pub frames: Vec<ExpectedFrame>,
    /// If not, older frames follow that execution has not shown.
    pub whole: bool,
    /// The logical stack, newest first, from a runtime in which that is judged whole.
    pub path: Option<Vec<String>>,
    /// The other stack that is right, during a handover.
    pub handover: Option<Vec<ExpectedFrame>>,
    /// The runtime was overwriting the stack, so no unwinder can be blamed for missing these frames.
    pub damaged: bool,
    /// For a case: the companion's tables lead to `frames`.
    pub tables: Option<bool>,
}

/// What has been exported.
#[derive(Clone, Debug)]
pub struct Exported {
    /// The path within the folder of the executable that goes with the core.
    pub program: String,
    /// `None` if the recording has no truth.
    pub expected: Option<Expected>,
}

impl Exported {
    /// The name of the core file.
    pub const CORE: &str = "core";
    /// That of the file with the truth.
    pub const EXPECTED: &str = "expected.json";
}

impl Recording {
    /// Writes the stop `number` of `run`, counted from 1, into `folder`.
    ///
    /// # Errors
    /// Fails if there is no such stop, if the run breaks the format, or if a file cannot be written.
    pub fn export(&self, run: &RecordedRun, number: u64, folder: &Path) -> Result<Exported, Error> {
        if !(1..=run.stops).contains(&number) {
            return Err(Error::Input(format!(
                "{} has stops 1 to {}, and no stop {number}",
                run.case, run.stops
            )));
        }
        let ([one, other], unreadable) =
            (&mut [(); 2].map(|()| self.archive.clone()), |it| self.unreadable(it));
        let mut stops = StopReader::new(one, run.number, run.arch).map_err(unreadable)?;
        let expected = match Self::truth(other, run).map_err(unreadable)? {
            Some((known, mut truth)) => expect(run, number, &mut stops, &known, &mut truth).map(Some),
            None => (0..number).try_for_each(|_| stops.advance()).map(|()| None),
        };
        let expected = expected.map_err(unreadable)?;
        let (program, files, core) = dump(run, &stops).map_err(unreadable)?;

        let inner = folder.join(FILES);
        std::fs::create_dir_all(&inner).map_err(|error| Error::file("write", &inner, &error))?;
        files.iter().try_for_each(|file| Output::replace(&folder.join(&file.name), &file.file))?;
        Output::replace(&folder.join(Exported::CORE), core)?;
        // Without a truth this is `null`, so that no earlier export's frames stay beside the core.
        let text =
            serde_json::to_string_pretty(&expected).map_err(|error| Error::Harness(error.to_string()))?;
        Output::replace(&folder.join(Exported::EXPECTED), text + "\n")?;
        Ok(Exported { program, expected })
    }
}

/// The path of the executable, the files with their paths for names, and the core.
fn dump(run: &RecordedRun, stops: &StopReader<'_>) -> io::Result<(String, Vec<Module>, Vec<u8>)> {
    let (stop, mut taken) = (stops.stop(), HashSet::new());
    let modules = &stop.process.modules;
    let mut files =
        Vec::from_iter(modules.iter().map(|it| Module { name: path_for(it, &mut taken), ..it.clone() }));
    let mut memory = stops.memory.segments();
    let program = match stops.tables.as_ref().and_then(|tables| tables.modules.first()) {
        Some(companion) => Module { name: COMPANION.into(), ..companion.clone() },
        None if files.is_empty() => return Err(damaged("no file is loaded at that stop")),
        None => {
            let named = || modules.iter().position(|module| module.name == run.case);
            let program = files.remove(linked_program(run.arch, modules).or_else(named).unwrap_or(0));
            memory = with_link_map(run.arch, &program, &files, memory);
            program
        }
    };
    let core = core_file(run.arch, stop.registers, &program, &memory).map_err(damaged)?;
    let path = files.push_mut(program).name.clone();
    Ok((path, files, core))
}

/// A path that is within the folder, whatever the recording calls `module`, and not yet `taken`.
fn path_for(module: &Module, taken: &mut HashSet<String>) -> String {
    let plain = |c: char| if c.is_ascii_alphanumeric() || "+-.".contains(c) { c } else { '_' };
    let name = String::from_iter(module.name.trim_start_matches('.').chars().map(plain).take(LONGEST_NAME));
    let is_free = !name.is_empty() && !taken.contains(&name);
    let name = if is_free { name } else { format!("{name}~{}", taken.len()) };
    taken.insert(name.clone());
    format!("{FILES}/{name}")
}

/// Moves `stops` to the stop `number`, and returns the truth there.
fn expect(
    run: &RecordedRun,
    number: u64,
    stops: &mut StopReader<'_>,
    known: &Known,
    truth: &mut Decoder<'_>,
) -> io::Result<Expected> {
    let (mut names, mut process) = (Names::default(), Latest::default());
    known.teach(&mut names);
    // Generated code can be named only at the stops that saved its name.
    let mut advance = || {
        let told = stops.advance().and_then(|()| truth.next())?;
        let stop = stops.stop();
        if process.moves_to(stop.process) {
            names.learn(&stop);
            told.stack.callers().for_each(|frame| names.note(&stop, frame.pc));
        }
        names.placed.clone_from(&told.placed);
        names.note(&stop, stop.registers.pc);
        io::Result::Ok(told)
    };
    (1..number).try_for_each(|_| advance().map(drop))?;
    let Told { stack, logical, path, tables_read, .. } = advance()?;
    let (after, damaged) = hindsight(truth, run.stops - number)?;
    let name = |scope: &Scope| scope_text(scope, &|id| known.function(id));
    let listed = |stack: &Stack, scopes: &[(usize, Scope)]| {
        let frames = [stops.stop().frame()].into_iter().chain(stack.callers()).chain(returned(stack, known));
        Vec::from_iter(frames.enumerate().map(|(index, Frame { pc, sp })| {
            let own = &scopes[scopes.partition_point(|(frame, _)| *frame < index)..];
            let own = own.iter().take_while(|(frame, _)| *frame == index);
            let inlined = own.map(|(_, scope)| name(scope)).collect();
            ExpectedFrame {
                pc: format!("{pc:#x}"),
                sp: format!("{sp:#x}"),
                at: names.place(pc, follows_call(stack, index)),
                inlined,
            }
        }))
    };
    Ok(Expected {
        format: FORMAT,
        case: run.case.clone(),
        arch: run.arch,
        runtime: run.runtime.clone(),
        version: run.version.clone(),
        stop: number,
        frames: listed(&stack, &logical.scopes),
        whole: stack.base == Base::Outermost,
        path: path.map(|path| {
            path.activations.iter().map(|it| name(&Scope { function: it.function, position: None })).collect()
        }),
        handover: after.map(|after| listed(&after, &[])),
        damaged,
        tables: stops.tables.is_some().then_some(tables_read.is_some()),
    })
}

/// What the `later` stops say of the latest: its other stack, and whether it was damaged.
fn hindsight(truth: &mut Decoder<'_>, later: u64) -> io::Result<(Option<Stack>, bool)> {
    let (mut other, mut is_damaged) = (None, false);
    for distance in 1..=later.min(Handover::HINDSIGHT as u64 + 1) as usize {
        if let Some(Handover { stops, after, damaged }) = truth.next()?.handover {
            other = (distance <= stops).then_some(after).or(other);
            is_damaged |= distance <= damaged;
        }
    }
    Ok((other, is_damaged))
}

/// The frames beneath `stack` that were later seen to return.
fn returned<'a>(stack: &Stack, known: &'a Known) -> impl Iterator<Item = Frame> + use<'a> {
    let older = match stack.base {
        Base::Older { era, returned } => known.eras[era].confirmed.get(returned..).unwrap_or_default(),
        Base::Outermost => &[],
    };
    let is_certain =
        |it: &&Confirmed| [&it.pc, &it.sp].iter().all(|range| range.end.wrapping_sub(range.start) == 1);
    older.iter().take_while(is_certain).map(|it| Frame { pc: it.pc.start, sp: it.sp.start })
}
