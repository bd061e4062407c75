//! The command, as users and scripts meet it.

mod support;

use std::fs;

use framecheck_recording::Arch;
use framecheck_synth::DIALECTS;
use support::{Ran, results, run};

const HEART: &str = "fn main frame=48 {\n    work 2\n    inline helper { call leaf }\n    loop 3 { call leaf }\n}\nfn leaf frame=0 { work 1 }\nexpect in=leaf visit=1 leaf helper main\n";

/// Runs `command` on a file with these contents.
fn on_file(command: &str, name: &str, contents: impl AsRef<[u8]>) -> Ran {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(name);
    fs::write(&path, contents).unwrap();
    run([command.as_ref(), path.as_os_str()])
}

#[test]
fn the_built_in_suite_passes_and_each_case_has_a_result_or_a_reason() {
    // Under an emulator the conformance trials cover the other runtimes, which take minutes.
    let is_whole = support::runner().is_none();
    let (results, ran) = results(0, "run", if is_whole { &[] } else { &["--runtime", "llvm"] });
    let listed = run(["list", "cases"]).exits(0).stdout;
    for dialect in DIALECTS.iter().filter(|it| is_whole || it.runtime == "llvm") {
        let own =
            results.iter().filter(|it| it["runtime"] == dialect.runtime && it["version"] == dialect.version);
        let judged: Vec<_> = own.map(|result| result["case"].as_str().unwrap()).collect();
        let is_heading = |line: &str| line.split([' ', ',', ':']).any(|word| word == dialect.to_string());
        let reasons = ran.stdout.lines().skip_while(|line| !is_heading(line)).skip(1);
        let reasons = reasons.take_while(|line| line.starts_with(' '));
        let excused: Vec<_> = reasons.filter_map(|line| line.split_whitespace().next()).collect();
        let names = listed.lines().filter_map(|line| line.split(' ').next());
        assert!(judged.len() >= 45 && names.filter(|name| !excused.contains(name)).eq(judged), "{dialect}");
    }
    for result in &results {
        assert_eq!([&result["arch"], &result["unwinder"]], [Arch::HOST.name(), "core"]);
        assert_eq!(result["frames"]["exact"], result["stops"]);
    }
}

#[test]
fn a_case_that_is_not_applicable_is_listed_and_never_passes() {
    for command in ["run", "show"] {
        let ran = run([command, "calls/tail", "--runtime", "hotspot"]).complains(3, "no case is applicable");
        assert!(ran.stdout.contains("calls/tail  line 4: HotSpot makes no tail calls"), "{}", ran.stdout);
        assert!(!ran.stdout.contains("passed"));
        let others =
            run([command, "calls/tail", "--runtime", "hotspot", "--runtime", "llvm"]).exits(0).stdout;
        assert!(others.contains("not applicable to hotspot@8") && others.matches("passed").count() == 1);
    }
}

#[test]
fn a_place_is_shown_in_the_dialects_that_have_it() {
    let shown = run(["show", "frames/leaf", "--at", "Case.leaf"]).exits(0).stdout;
    assert_eq!(shown.matches("Case.leaf:\n").count(), 3, "{shown}");
    run(["show", "frames/leaf", "--at", "nowhere"]).complains(2, "no function or instruction nowhere");
}

#[test]
fn a_failure_fits_one_screen_and_its_command_shows_it_again() {
    let (results, ran) = results(
        1,
        "run",
        &["frames", "--runtime", "llvm", "--unwinder", "frame-pointer", "--unwinder", "core", "--jobs", "2"],
    );
    assert!(results.iter().all(|result| (result["unwinder"] == "core") == (result["frames"]["wrong"] == 0)));
    assert!(ran.stdout.lines().count() <= 30, "{}", ran.stdout);
    let again = ran.stdout.lines().find_map(|line| line.trim().strip_prefix("again: framecheck ")).unwrap();
    let shown = run(shlex::split(again).unwrap()).exits(1).stdout;
    assert!(shown.contains(ran.stdout.split("\n\n").next().unwrap()), "{shown}");
}

#[test]
fn a_case_gives_the_same_result_however_it_was_saved() {
    let clean = on_file("run", "a.kdl", HEART).exits(0).stdout;
    let variants = [
        HEART.replace('\n', "\r\n"),
        format!("\u{feff}{HEART}"),
        HEART.replace('\n', "\n\n"),
        HEART.replace("leaf", "葉"),
        HEART.trim_end().into(),
    ];
    for text in variants {
        assert_eq!(on_file("run", "größe 1.kdl", text).exits(0).stdout, clean);
    }
    let utf16: Vec<u8> = "\u{feff}fn main".encode_utf16().flat_map(u16::to_le_bytes).collect();
    on_file("run", "a.kdl", utf16).complains(2, "UTF-8");
}

#[test]
fn a_typo_is_pointed_at() {
    let ran = on_file("run", "typo.kdl", HEART.replace("loop 3", "lop 3"))
        .complains(2, "typo.kdl:4: `lop` is not a statement");
    assert!(ran.stderr.contains("lop 3 { call leaf }") && ran.stderr.contains("did you mean `loop`?"));
}

#[test]
fn an_expect_that_does_not_hold_fails_the_run() {
    on_file("run", "a.kdl", HEART.replace("visit=1", "visit=2"))
        .complains(1, "a.kdl:7: this `expect` does not hold: the stack is `leaf main`");
    on_file("show", "a.kdl", HEART.replace("visit=1", "visit=5")).complains(1, "starts 4 time(s)");
}

#[test]
fn code_that_never_ran_is_noted() {
    on_file("run", "a.kdl", format!("{HEART}fn unused {{ work 1 }}")).complains(0, "never ran, from line 8");
    // This dialect generates no code for it.
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("a.kdl");
    fs::write(&path, "fn main {\n  if after=1 {\n    work 1\n  }\n}").unwrap();
    run(["run", path.to_str().unwrap(), "--runtime", "hotspot"]).complains(0, "never ran, from line 3");
}

#[test]
fn bad_usage_exits_2() {
    run(["run", "frames/laef"]).complains(2, "did you mean frames/leaf?");
    run(["run", "--runtime", "llvm@1"]).complains(2, "llvm@19");
    run(["run", "--unwinder", "nobody"]).complains(2, "frame-pointer");
    if Arch::HOST != Arch::Arm {
        run(["run", "frames/leaf", "--unwinder", "arm-heuristic"]).complains(2, "knows only arm");
    }
    run(["run", "--jobs", "0"]).exits(2);
    run(["run", "--json", "/no/such/folder/out.json"]).complains(2, "cannot write /no/such/folder/out.json");
    run(["show", "frames"]).complains(2, "several cases");
    run(["trace", "--", "/no/such/program"]).complains(2, "/no/such/program");
    let empty = tempfile::tempdir().unwrap();
    run(["run".as_ref(), empty.path().as_os_str()]).complains(2, "holds no .kdl file");
}

#[test]
fn a_missing_emulator_is_named_and_nothing_passes() {
    // The runner of a cross build is itself found by the PATH.
    let folder = tempfile::tempdir().unwrap();
    let mut found = support::framecheck();
    let program = std::env::split_paths(&std::env::var_os("PATH").unwrap())
        .map(|folder| folder.join(found.get_program()))
        .find(|path| path.is_file());
    let foreign = if Arch::HOST == Arch::Arm { "aarch64" } else { "arm" };
    found.args(["run", "--arch", foreign]);
    let mut command = std::process::Command::new(program.unwrap());
    let ran = Ran::of(command.args(found.get_args()).env("PATH", folder.path())).complains(2, "qemu-user");
    assert_eq!(ran.stdout, "");
}

#[test]
fn control_characters_never_reach_the_terminal() {
    let ran = on_file("run", "\x1b[2J.kdl", "fn main { \"\\u{1b}[2J\" }\n// \x1b[2J").exits(2);
    assert!(!ran.stderr.contains('\x1b'), "{:?}", ran.stderr);
}

#[test]
fn a_damaged_section_is_named_with_its_place() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("image");
    run(["show", "safepoints/locations", "--runtime", "llvm", "--elf", path.to_str().unwrap()]).exits(0);
    let mut file = fs::read(&path).unwrap();
    let range = {
        use object::{Object, ObjectSection};
        let (start, size) = object::File::parse(&*file)
            .unwrap()
            .section_by_name(".llvm_stackmaps")
            .unwrap()
            .file_range()
            .unwrap();
        start as usize..(start + size) as usize
    };
    let section = file[range.clone()].to_vec();
    assert!(
        on_file("inspect", "bare", &section)
            .exits(0)
            .stdout
            .contains("ConstantIndex 1 = 18446744071562067967")
    );
    on_file("inspect", "short", &section[..100])
        .complains(2, "at byte 100 of the stack map section: the section is truncated");
    on_file("inspect", "empty", "").complains(2, "truncated");
    on_file("inspect", "text", "hello").complains(2, "neither an ELF file");
    on_file("inspect", "half", &file[..file.len() / 2]).complains(2, "not a valid ELF file");
    // The first location follows the header, one function, two constants and
    // the record's own header.
    file[range.start + 72] = 9;
    on_file("inspect", "corrupt", &file)
        .complains(2, "at byte 72 of the stack map section: 9 is no kind of location");
}

#[test]
fn code_that_shares_an_address_has_labels_of_its_own_which_show_takes() {
    let case = ["code/reuse", "--runtime", "pypy", "--unwinder", "frame-pointer"];
    let (results, _) = results(1, "run", &case);
    let places = results[0]["failures"].as_array().unwrap().iter().map(|it| it["at"].as_str().unwrap());
    for function in ["loop first+", "loop second+"] {
        let at = places.clone().find(|at| at.starts_with(function)).unwrap();
        assert!(
            run([&["show", "--at", at][..], &case].concat()).exits(1).stdout.contains(&format!(" at {at},"))
        );
    }
}
