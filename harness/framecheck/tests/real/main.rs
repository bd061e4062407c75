//! Trials on real programs and against real tools. Each names the tools that it
//! needs, and is skipped without them.

mod build;
mod coroutines;
mod dart;
mod dart_sdk;
mod dart_tables;
mod inline_records;
mod java;
mod jdk;
mod peers;
mod plug_ins;
mod profilers;
mod programs;
mod pypy;
mod pypy_stack;
mod stack;
mod stack_maps;
mod steppers;
#[path = "../support/mod.rs"]
mod support;

fn main() {
    let mut trials = support::Trials::default();
    programs::add(&mut trials);
    coroutines::add(&mut trials);
    stack_maps::add(&mut trials);
    steppers::add(&mut trials);
    java::add(&mut trials);
    inline_records::add(&mut trials);
    stack::add(&mut trials);
    dart::add(&mut trials);
    dart_tables::add(&mut trials);
    pypy::add(&mut trials);
    pypy_stack::add(&mut trials);
    plug_ins::add(&mut trials);
    peers::add(&mut trials);
    profilers::add(&mut trials);
    trials.run()
}
