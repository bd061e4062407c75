//! Mistakes in a case are refused at their line, and limits hold.

use framecheck_recording::Arch;
use framecheck_synth::{Case, DIALECTS};

#[track_caller]
fn refuses(text: &str, line: u32, message: &str) {
    let error = Case::parse("test.kdl", text).unwrap_err();
    assert!(error.line == line && error.message.contains(message), "{error}");
}

#[test]
fn each_mistake_is_named_at_its_line() {
    refuses("", 1, "no `fn main`");
    refuses("fn main {\n  call lief\n}\nfn leaf", 2, "no `fn` is named `lief`");
    refuses("fn main\r\n\r\nfn main", 3, "defined twice");
    refuses("fn main {\n  work 1\n  work\n}", 3, "needs a number");
    refuses("fn main {\n  work -1\n}", 2, "from 1 to 100000");
    refuses("fn main {\n  work 1 call main\n}", 2, "no further argument");
    refuses("fn main {\n  work 1 { work 1 }\n}", 2, "takes no block");
    refuses("\nfn main frmae=8", 2, "no property `frmae`");
    refuses("fn main frame=8 frame=16", 1, "given twice");
    refuses("fn main align=24", 1, "power of two");
    refuses("fn main probe=1", 1, "`#true` or `#false`");
    refuses("fn main {\n  if { work 1 }\n}", 2, "exactly one of");
    refuses("fn main {\n  work 1\n  else { work 1 }\n}", 3, "must follow an `if`");
    refuses("fn main {\n  return\n  work 1\n}", 3, "can never run");
    refuses("fn main {\n  hold regster { }\n}", 2, "kind of value");
    refuses("fn main { work 1 }\nexpect main", 2, "needs `in=NAME`");
    refuses("fn main { work 1 }\nexpect in=main mian", 2, "`mian`");
    refuses("fn main\nwork 1", 2, "top level");
    refuses("fn main {\n  work \"1\n}", 1, "never closed");
    refuses("fn main {\n  work 1\n  work 1x\n}", 3, "not valid KDL");
    refuses("fn main\n\nfn f probe=true", 3, "not valid KDL");
    refuses("fn main\n}", 2, "closes nothing");
}

#[test]
fn a_case_that_would_not_end_is_refused() {
    refuses("fn main {\n  call main\n}", 2, "calls nest more than");
    refuses("fn main {\n  tail-call main\n}", 2, "runs for more than");
    refuses("fn main {\n  loop 9999999 { loop 9999999 { } }\n}", 2, "runs for more than");
    refuses("fn main {\n  loop 100 { alloca 16000000 }\n}", 2, "MiB of stack");
}

#[test]
fn nesting_is_allowed_up_to_its_limit_and_refused_past_it() {
    let nested =
        |depth| format!("fn main {{ {} safepoint {} }}", "inline a { ".repeat(depth), "}".repeat(depth));
    assert!(DIALECTS[0].build(&Case::parse("test.kdl", &nested(1000)).unwrap(), Arch::HOST).is_ok());
    refuses(&nested(100_000), 1, "may nest only");
    refuses(&"/*".repeat(100_000), 1, "never closed");
    refuses(&"a /-{ ".repeat(30), 1, "may nest only");
    // Closing braces in strings and comments close nothing.
    refuses(&"a \"}\" #\"\"}\"# /* } */ { // }\n".repeat(2000), 1201, "may nest only");
}

#[test]
fn long_comments_and_many_errors_take_no_stack() {
    let comment = format!("fn main /* {} */ {{ /-call f\n work 1 }} // {{", "a * b / ".repeat(50_000));
    assert!(Case::parse("test.kdl", &comment).is_ok());
    refuses(&format!("fn main\n{}", "= =\n".repeat(20_000)), 2, "not valid KDL");
}

#[test]
fn a_visit_is_the_start_of_a_work_written_directly_in_the_name() {
    let text = "fn main { work 5; inline main { work 1 }; inline other { work 1 }; work 1 }\n\
        expect in=main visit=2 main main\nexpect in=main visit=3 main\nexpect in=other other main\n\
        expect in=main visit=4 main\nexpect in=main visit=1 other";
    let unmet: Vec<_> =
        Case::parse("test.kdl", text).unwrap().unmet_expects().iter().map(|error| error.line).collect();
    assert_eq!(unmet, [5, 6]);
}
