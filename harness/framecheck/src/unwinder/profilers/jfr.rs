//! The samples and settings in async-profiler's JFR recording.

use std::collections::HashMap;
use std::fs::File;
use std::io::BufReader;
use std::path::Path;
use std::rc::Rc;

use framecheck_trace::JavaFrame;
use jfrs::reader::JfrReader;
use jfrs::reader::event::Accessor;
use jfrs::reader::value_descriptor::ValueDescriptor;

/// One frame of a sample.
pub(super) enum Listed {
    /// A method with a machine frame.
    Java(JavaFrame),
    Inlined,
    /// Native code, a stub, or a note of the profiler's.
    Other(String),
}

#[derive(Default)]
pub(super) struct Recording {
    pub settings: HashMap<String, String>,
    /// In order, each with its time in ticks and its frames, newest first.
    pub samples: Vec<(i64, Rc<[Listed]>)>,
}

fn text(value: &Accessor<'_>, fields: &[&str]) -> Option<String> {
    let (first, rest) = fields.split_first()?;
    let value = rest.iter().try_fold(value.get_field(first)?, |value, field| value.get_field(field))?;
    <&str>::try_from(value.value).ok().map(Into::into)
}

fn listed(frame: &Accessor<'_>) -> Option<Listed> {
    let name = text(frame, &["method", "name", "string"])?;
    let is_compiled = match &*text(frame, &["type", "description"])? {
        "Interpreted" => false,
        "JIT compiled" | "C1 compiled" => true,
        "Inlined" => return Some(Listed::Inlined),
        _ => return Some(Listed::Other(name)),
    };
    let class = text(frame, &["method", "type", "name", "string"])?;
    let method = JavaFrame::name(&class, &name, &text(frame, &["method", "descriptor", "string"])?);
    Some(Listed::Java(JavaFrame { method: Some(method), is_compiled, is_optional: false }))
}

/// `stacks` are those of the chunk that have been read already.
fn sample(event: &Accessor<'_>, stacks: &mut HashMap<i64, Rc<[Listed]>>) -> Option<(i64, Rc<[Listed]>)> {
    let time = i64::try_from(event.get_field("startTime")?.value).ok()?;
    let stack = event.get_field_raw("stackTrace")?;
    let &ValueDescriptor::ConstantPool { constant_index, .. } = stack.value else { return None };
    if let Some(known) = stacks.get(&constant_index) {
        return Some((time, known.clone()));
    }
    let frames = stack.get_field("frames")?.as_iter()?.map(|frame| listed(&frame)).collect::<Option<_>>()?;
    Some((time, stacks.entry(constant_index).or_insert(frames).clone()))
}

impl Recording {
    pub fn read(path: &Path) -> Result<Self, Box<dyn std::error::Error>> {
        let mut recording = Self::default();
        for chunk in JfrReader::new(BufReader::new(File::open(path)?)).chunks() {
            let ((mut reader, chunk), mut stacks) = (chunk?, HashMap::new());
            for event in reader.events(&chunk) {
                let event = event?;
                let value = event.value();
                match event.class.name() {
                    "jdk.ExecutionSample" => {
                        recording.samples.push(sample(&value, &mut stacks).ok_or("a sample lacks a field")?);
                    }
                    "jdk.ActiveSetting" => {
                        recording.settings.extend(text(&value, &["name"]).zip(text(&value, &["value"])));
                    }
                    _ => {}
                }
            }
        }
        recording.samples.sort_by_key(|(time, _)| *time);
        Ok(recording)
    }
}
