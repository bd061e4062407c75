//! Expectation files, shards, JUnit's XML, and the trials that a library's own tests get.

mod support;

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use framecheck::unwinder::{Answer, Core};
use framecheck::{Trials, find_cases};
use libtest_mimic::Arguments;
use quick_xml::events::Event;
use tempfile::TempDir;

use support::{Ran, Spoiled, results, run};

/// The control fails in this case, and the core does not.
const CONTROL: [&str; 5] = ["frames/frame-pointer", "--runtime", "llvm", "--unwinder", "frame-pointer"];

fn path(folder: &TempDir, name: &str) -> String {
    folder.path().join(name).display().to_string()
}

fn control(options: &[&str]) -> Ran {
    run([&["run"], &CONTROL[..], options].concat())
}

/// A file that expects the control's failures, and its text.
fn recorded(folder: &TempDir) -> (String, String) {
    let file = path(folder, "bekannte Fehler ä.toml");
    control(&["--expect", &file, "--update"]).exits(0);
    let text = fs::read_to_string(&file).unwrap();
    assert!(text.contains("\"middle+0x0\"") && !text.contains("0x1000"), "{text}");
    (file, text)
}

#[test]
fn known_failures_pass_and_new_ones_fail() {
    let folder = tempfile::tempdir().unwrap();
    let (file, text) = recorded(&folder);
    assert!(control(&["--expect", &file]).exits(0).stdout.contains("failed as expected"));
    fs::write(&file, text.replace("\"middle+0x0\", ", "")).unwrap();
    let printed = control(&["--expect", &file]).exits(1).stdout;
    assert!(printed.contains("wrong at middle+0x0") && printed.matches("wrong at").count() == 1, "{printed}");
}

#[test]
fn an_unexpected_pass_fails_and_updating_keeps_reasons_comments_and_other_results() {
    let folder = tempfile::tempdir().unwrap();
    let (file, text) = recorded(&folder);
    let other = text[text.find("[[known]]").unwrap()..].replace("frames/frame-pointer", "not/run");
    let edited = text.replace("reason = \"\"", "# See the thread.\nreason = \"größe\"") + "\n" + &other;
    fs::write(&file, edited.replacen("\"middle+0x0\"", "\"middle+0x0\", \"middle+0x999\"", 1)).unwrap();
    assert!(control(&["--expect", &file]).exits(1).stdout.contains("no longer wrong at middle+0x999"));
    control(&["--expect", &file, "--update"]).exits(0);
    assert_eq!(fs::read_to_string(&file).unwrap(), edited);

    fs::write(&file, edited.replacen("verdict = \"wrong\"", "verdict = \"crash\"", 1)).unwrap();
    control(&["--expect", &file]).exits(1);
    control(&["--expect", &file, "--update"]).exits(0);
    let (results, _) = results(0, "run", &[&CONTROL[..], &["--expect", &file]].concat());
    assert!(results[0]["failures"].as_array().unwrap().iter().all(|failure| failure["expected"] == "größe"));
}

#[test]
fn a_file_as_windows_saves_it_reads_the_same() {
    let folder = tempfile::tempdir().unwrap();
    let (file, text) = recorded(&folder);
    let saved = text.replace('\n', "\r\n");
    fs::write(&file, format!("\u{feff}{saved}")).unwrap();
    control(&["--expect", &file]).exits(0);
    control(&["--expect", &file, "--update"]).exits(0);
    assert_eq!(fs::read_to_string(&file).unwrap(), saved);
}

#[test]
fn a_bad_file_is_named_with_its_line_and_left_alone() {
    let folder = tempfile::tempdir().unwrap();
    let (file, text) = recorded(&folder);
    for (bad, why) in [
        (text.replacen("verdict = \"", "verdict = \"un", 1), ".toml:9: unknown variant `un"),
        (text.replacen("reason =", "raeson =", 1), ".toml:10: unknown field `raeson`"),
        (text.replace("format = 1", "format = 2"), "its format is 2"),
        (format!("format = {}", "[".repeat(100_000)), ".toml:1: "),
    ] {
        fs::write(&file, &bad).unwrap();
        control(&["--expect", &file, "--update"]).complains(2, why);
        assert_eq!(fs::read_to_string(&file).unwrap(), bad);
    }
    control(&["--expect", &file, "--json", &file]).complains(2, "is given for two of");
    control(&["--expect", &path(&folder, "absent")]).complains(2, "cannot read");
}

#[test]
fn merged_shards_equal_the_whole_run() {
    let folder = tempfile::tempdir().unwrap();
    let suite =
        ["inlining/nested", "frames/leaf", "calls/tail", "--runtime", "llvm", "--unwinder", "frame-pointer"];
    let files = ["1", "2"].map(|index| {
        let file = path(&folder, index);
        run([&["run", "--shard", &format!("{index}/2"), "--json", &file][..], &suite].concat()).exits(1);
        file
    });
    let ((mut whole, _), (merged, _)) =
        (results(1, "run", &suite), results(1, "merge", &[&files[1], &files[0]]));
    whole.sort_by_key(|result| result["case"].to_string());
    assert!(whole.len() == 3 && merged == whole);

    let known = path(&folder, "known");
    run(["merge", &files[0], &files[1], "--expect", &known, "--update"]).exits(0);
    run([&["run", "--expect", &known][..], &suite].concat()).exits(0);
    run(["merge", &files[0]]).complains(2, "shard 2/2 are missing");
    run(["merge", &files[0], &files[0]]).complains(2, "repeats the result for inlining/nested");
    run([&["run", "--shard", "2/2", "--json", &files[1], "frames/large", "frames/mixed"][..], &suite[3..]]
        .concat())
    .exits(1);
    run(["merge", &files[0], &files[1]]).complains(2, "another run");
    run(["merge", &known]).complains(2, "holds no results: expected value at line 1");
    run(["run", "--shard", "3/2"]).complains(2, "I from 1 to N");
    run([&["run", "--shard", "1/4"][..], &suite].concat()).complains(2, "more parts than the 3");
}

#[test]
fn junit_holds_any_name_as_text() {
    let folder = tempfile::tempdir().unwrap();
    let (case, file) = (path(&folder, "<a> & \"\u{1}\".kdl"), path(&folder, "junit.xml"));
    fs::write(&case, "fn main { call \"]]><b>\" }\nfn \"]]><b>\" { work 1 }").unwrap();
    run([
        "run",
        &case,
        "--runtime",
        "llvm",
        "--unwinder",
        "core",
        "--unwinder",
        "frame-pointer",
        "--junit",
        &file,
    ])
    .exits(1);
    let text = fs::read_to_string(file).unwrap();
    let mut reader = quick_xml::Reader::from_str(&text);
    let events =
        std::iter::from_fn(|| Some(reader.read_event().unwrap()).filter(|event| *event != Event::Eof));
    let tags = events.filter_map(|event| match event {
        Event::Start(tag) | Event::Empty(tag) => Some(String::from_utf8(tag.name().0.into()).unwrap()),
        _ => None,
    });
    assert_eq!(
        tags.collect::<Vec<_>>().join(" "),
        "testsuites testsuite testcase testsuite testcase failure"
    );
    assert!(
        text.contains("tests=\"2\" failures=\"1\"")
            && text.contains("&lt;b&gt;+0x0")
            && !text.contains('\u{1}'),
        "{text}"
    );
}

#[test]
fn an_output_keeps_its_link_and_its_permissions_and_survives_a_failed_run() {
    let folder = tempfile::tempdir().unwrap();
    let (file, link) = (path(&folder, "file"), path(&folder, "link"));
    fs::write(&file, "old").unwrap();
    fs::set_permissions(&file, PermissionsExt::from_mode(0o600)).unwrap();
    symlink(&file, &link).unwrap();
    run(["trace", "--json", &link, "--", "/no/such/program"]).exits(2);
    assert_eq!(fs::read_to_string(&file).unwrap(), "old");
    control(&["--json", &link]).exits(1);
    assert!(fs::read_to_string(&file).unwrap().contains("frame-pointer") && fs::read_link(link).is_ok());
    assert_eq!(fs::metadata(file).unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
}

#[test]
fn a_librarys_trials_pass_and_fail_with_its_unwinder() {
    let folder = tempfile::tempdir().unwrap();
    let conclude = |trials: Trials| {
        let trials = trials.cases(find_cases(&["frames/leaf".into()]).unwrap()).runtimes(&["llvm"]).unwrap();
        let filter = Some(format!("{}::llvm@19::frames/leaf", framecheck::unwinder::Arch::HOST));
        let arguments = Arguments { filter, logfile: Some(path(&folder, "log")), ..Arguments::default() };
        let conclusion = libtest_mimic::run(&arguments, trials.list().unwrap());
        (conclusion.num_passed, conclusion.num_failed)
    };
    assert_eq!(conclude(Trials::new(Core::default)), (1, 0));
    assert_eq!(
        conclude(Trials::new(|| Spoiled::new(|answer: &mut Answer| answer.frames[1].sp += 8))),
        (0, 1)
    );

    let (short, known) =
        (|| Spoiled::new(|answer: &mut Answer| answer.frames.truncate(1)), path(&folder, "known"));
    fs::write(&known, "format = 1").unwrap();
    let expectations = framecheck::Expectations::read(known.as_ref()).unwrap();
    let mut outcomes = support::run_on_host(&support::built_in("frames/leaf"), short()).outcomes;
    outcomes[0].case = "frames/leaf".into();
    expectations.update(&outcomes).unwrap();
    assert_eq!(conclude(Trials::new(short).expect(&known).unwrap()), (1, 0));
}
