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
fn mistakes_about_tiers_and_exceptions_are_named_at_their_lines() {
    refuses("\nfn main tier=optimizing", 2, "`tier` cannot have this value");
    refuses("fn main {\n  call f via=vtable indirect=#true\n}\nfn f", 2, "only one of");
    refuses("fn main {\n  work 1\n  catch { }\n}", 3, "must follow a `try`");
    refuses("fn main {\n  call f\n}\nfn f {\n  throw\n}", 5, "nothing catches");
    refuses("fn main {\n  try { throw }\n  catch { throw }\n}", 3, "nothing catches");
    refuses("fn main {\n  try { throw\n work 1 }\n}", 3, "can never run");
    refuses("fn main {\n  loop 2 osr=2 { }\n}", 2, "less than the loop's count");
    refuses("fn main {\n  loop 2 tier=baseline { }\n}", 2, "needs `osr=N`");
    refuses("fn main {\n  loop 2 osr=1 tier=native { }\n}", 2, "`tier` cannot have this value");
    refuses("fn main {\n  inline f { loop 2 osr=1 { } }\n}", 2, "an `inline` cannot use `osr`");
    refuses("fn main {\n  inline f { invalidate }\n}", 2, "an `inline` cannot use `invalidate`");
    refuses("fn main tier=native {\n  deoptimise\n}", 2, "a native function cannot");
}

#[test]
fn mistakes_about_traces_are_named_at_their_lines() {
    refuses("fn main {\n  compile f\n}\nfn f", 2, "`f` has code already");
    refuses("fn main {\n  free f\n  free f\n}\nfn f", 3, "`f` has no code to free");
    refuses("fn main { call f }\nfn f {\n  free main\n}", 3, "`main` is running the code");
    refuses("fn main {\n  free f\n}\nfn f tier=native", 2, "`f` is native");
    refuses("fn main {\n  compile g\n}\nfn f\nfn g tier=interpreted reuses=f", 2, "`f` still has its code");
    refuses("fn main\nfn g reuses=main", 2, "needs `tier=interpreted`");
    refuses("fn main\nfn g tier=interpreted reuses=g", 2, "an address of its own");
    refuses("fn main tier=native\nfn g tier=interpreted reuses=main", 2, "native function cannot be reused");
    refuses("fn main\nfn g tier=interpreted reuses=mian", 2, "no `fn` is named `mian`");
    refuses("fn main tier=native {\n  bridge { }\n}", 2, "a native function cannot use `bridge`");
    refuses("fn main { inline f {\n  call f continues=#true\n  work 1\n} }\nfn f", 2, "the last statement");
    refuses("fn main { inline g {\n  call f continues=#true\n} }\nfn f", 2, "an `inline` of its callee");
    refuses("fn main { inline f {\n  call f continues=#true\n} }\nfn f tier=native", 2, "a native function");
    refuses("fn main { bridge {\n  loop 2 osr=1 { }\n} }", 2, "a `bridge` cannot use `osr`");
}

#[test]
fn mistakes_about_libraries_and_signals_are_named_at_their_lines() {
    let with_library = |main: &str, rest: &str| format!("fn main {main}\nlibrary l {{ fn f; fn g }}\n{rest}");
    refuses(&with_library("{ call f }", ""), 1, "only a native function");
    refuses(&with_library("tier=native { call g }", ""), 1, "not the first of a library");
    refuses(&with_library("tier=native { call f args=1 }", ""), 1, "takes no properties");
    refuses(&with_library("tier=native { tail-call f }", ""), 1, "in another file");
    refuses(
        &with_library("tier=native { call f }", "signal f"),
        1,
        "neither calls another file nor is called",
    );
    refuses(&with_library("", "signal g"), 3, "first function of a library");
    refuses(&with_library("", "signal main"), 3, "first function of a library");
    refuses(&with_library("", "signal f in=g"), 3, "comes after any library");
    refuses(&with_library("", "library l { fn h }"), 3, "a name of its own");
    refuses(&with_library("", "library \"../m\" { fn h }"), 3, "a name of its own");
    refuses(&with_library("", "library m { work 1 }"), 3, "nothing else");
    refuses(&with_library("", "library m"), 3, "one `fn` or more");
    refuses(&with_library("", "library m { fn h { call main } }"), 3, "in another file");
    refuses(&with_library("", "library m { fn h { exit } }"), 3, "cannot use `exit`");
    refuses(&with_library("", "library m { fn h tier=baseline }"), 3, "cannot have this value");
    refuses(&with_library("", "library m runtime=1 stack=above { fn h }"), 3, "only a library of C");
    refuses("fn main\nlibrary a runtime=1 { fn f }\nlibrary b runtime=1 { fn g }", 3, "only one of each");
    refuses("library l { fn main }", 1, "cannot be in a library");
    refuses(
        "fn main tier=native { call f }\nlibrary a { fn f { call g } }\nlibrary b { fn g { call f } }",
        3,
        "is running",
    );
    refuses(
        "fn main tier=native { try { call f } }\nlibrary a runtime=1 { fn f { throw } }",
        2,
        "nothing catches",
    );
    let many = String::from_iter((0..9).map(|index| format!("\nlibrary l{index} {{ fn f{index} }}")));
    refuses(&format!("fn main{many}"), 10, "at most 8 libraries");
    refuses("fn main {\n  call f\n  unreachable\n}\nfn f", 3, "control reaches");
    refuses("fn main {\n  exit\n  work 1\n}", 3, "can never run");
}

#[test]
fn a_throw_lands_in_the_nearest_try_and_leaves_its_frames_behind() {
    let text = "fn main { try { inline a { call f } }; catch { work 1 } }\n\
        fn f { try { inline b { throw } }; catch { work 1; throw } }\n\
        expect in=f f a main\nexpect in=main main";
    assert!(Case::parse("test.kdl", text).unwrap().unmet_expects().is_empty());
}

#[test]
fn what_a_dialect_cannot_express_is_named_and_never_built() {
    let long_method = "fn main tier=interpreted {\n  work 40000\n}";
    let obstacles = [
        ("llvm", "fn main {\n  deoptimise\n}", "no interpreter"),
        ("hotspot", "fn main {\n  alloca 8\n}", "fixed size"),
        ("hotspot", long_method, "too long"),
        ("dart", "fn main {\n  bridge { }\n}", "only a tracing JIT"),
        ("pypy", "fn main {\n  alloca 8\n}", "fixed size"),
    ];
    for (runtime, text, reason) in obstacles {
        let case = Case::parse("test.kdl", text).unwrap();
        for dialect in DIALECTS.iter().filter(|dialect| dialect.runtime == runtime) {
            for error in [dialect.obstacle(&case).unwrap(), dialect.build(&case, Arch::HOST).unwrap_err()] {
                assert!(error.line == 2 && error.message.contains(reason), "{error}");
            }
        }
    }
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
