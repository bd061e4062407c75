//! Results as JUnit's XML: a suite for each cell, and in it a test for each case.

use std::io;

use quick_xml::Writer;
use quick_xml::events::{BytesDecl, BytesText, Event};

use super::{by_cell, problems};
use crate::{Outcome, printable};

/// XML has no way to hold a control character other than these, or the last two of a plane.
fn legal(text: &str) -> String {
    let lines: Vec<_> = text.lines().map(printable).collect();
    lines.join("\n").replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}")
}

/// The whole document.
pub fn junit(outcomes: &[Outcome]) -> Vec<u8> {
    let mut writer = Writer::new_with_indent(Vec::new(), b' ', 2);
    let written =
        writer.write_event(Event::Decl(BytesDecl::new("1.0", Some("UTF-8"), None))).and_then(|()| {
            let all: Vec<_> = outcomes.iter().collect();
            write_group(&mut writer, "testsuites", "framecheck", &all, |writer| {
                by_cell(outcomes).iter().try_for_each(|(cell, members)| {
                    write_group(writer, "testsuite", cell, members, |writer| {
                        members.iter().try_for_each(|outcome| write_case(writer, cell, outcome))
                    })
                })
            })
        });
    written.expect("a vector takes every write");
    [writer.into_inner(), vec![b'\n']].concat()
}

fn is_skipped(outcome: &Outcome) -> bool {
    outcome.passed() && !outcome.judged_any()
}

fn write_group(
    writer: &mut Writer<Vec<u8>>,
    tag: &str,
    name: &str,
    outcomes: &[&Outcome],
    inside: impl FnOnce(&mut Writer<Vec<u8>>) -> io::Result<()>,
) -> io::Result<()> {
    let count =
        |holds: fn(&Outcome) -> bool| outcomes.iter().filter(|outcome| holds(outcome)).count().to_string();
    let attributes = [
        ("name", legal(name)),
        ("tests", count(|_| true)),
        ("failures", count(|it| !it.passed())),
        ("skipped", count(is_skipped)),
    ];
    let element = writer
        .create_element(tag)
        .with_attributes(attributes.iter().map(|(key, value)| (*key, value.as_str())));
    element.write_inner_content(inside).map(drop)
}

fn write_case(writer: &mut Writer<Vec<u8>>, cell: &str, outcome: &Outcome) -> io::Result<()> {
    let (class, name) = (legal(cell), legal(&outcome.case));
    let element =
        writer.create_element("testcase").with_attributes([("classname", &*class), ("name", &*name)]);
    let text = legal(&problems(outcome).to_string());
    let written = match text.lines().next() {
        Some(first) => element.write_inner_content(|writer| {
            let failure = writer.create_element("failure").with_attribute(("message", first));
            failure.write_text_content(BytesText::new(&text)).map(drop)
        }),
        None if is_skipped(outcome) => element.write_inner_content(|writer| {
            writer
                .create_element("skipped")
                .with_attribute(("message", "no stop was judged"))
                .write_empty()
                .map(drop)
        }),
        None => element.write_empty(),
    };
    written.map(drop)
}
