//! Files that are not what `--record` wrote.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;

use framecheck::unwinder::Core;
use framecheck::{Error, Recording};
use serde_json::Value;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use crate::support::{Trials, run, runner};
use crate::{Folder, kept};

pub fn add(trials: &mut Trials) {
    trials.add("damage::foreign-files-are-named", &[], foreign);
    trials.add("damage::a-cut-or-a-flipped-bit-changes-no-verdict", &[], accidents);
    trials.add("damage::broken-members-are-refused", &[], broken_members);
    trials.add("damage::changed-messages-cause-no-panic", &[], changed_messages);
    trials.add("damage::stops-without-their-truth-can-only-be-exported", &[], without_truth);
}

/// Copies the kept recording to `path`, with sound checksums. `change` may drop a member.
fn rewrite(path: &str, mut change: impl FnMut(&str, Vec<u8>) -> Option<Vec<u8>>) {
    let mut old = ZipArchive::new(File::open(kept("rec")).unwrap()).unwrap();
    let mut new = ZipWriter::new(File::create(path).unwrap());
    for index in 0..old.len() {
        let (mut member, mut bytes) = (old.by_index(index).unwrap(), Vec::new());
        let name = member.name().unwrap().into_owned();
        if name.contains('/') && !name.contains("/0/") {
            continue;
        }
        member.read_to_end(&mut bytes).unwrap();
        if name == "recording.json" {
            let mut manifest: Value = serde_json::from_slice(&bytes).unwrap();
            manifest["runs"].as_array_mut().unwrap().truncate(1);
            bytes = manifest.to_string().into();
        }
        if let Some(bytes) = change(&name, bytes) {
            new.start_file(name, SimpleFileOptions::default().compression_method(CompressionMethod::Stored))
                .unwrap();
            new.write_all(&bytes).unwrap();
        }
    }
    new.finish().unwrap();
}

/// The core's results on the first run, as JSON.
fn replay(path: &str) -> Result<String, Error> {
    let recording = Recording::open(Path::new(path), |_| true)?;
    let outcomes = recording.replay(&recording.runs()[0], &mut [Box::new(Core::default())], &|| {})?;
    Ok(serde_json::to_string(&outcomes).unwrap())
}

/// Places spread evenly over `length` bytes.
fn places(length: usize) -> impl Iterator<Item = usize> {
    (0..length).step_by(length.div_ceil(if runner().is_some() { 5 } else { 100 }))
}

fn foreign() {
    let folder = Folder::new();
    let path = folder.path("file");
    run(["replay", &path]).complains(2, "cannot read");
    run(["replay", &folder.path("")]).complains(2, "not a regular file");
    for text in ["", "{\"format\": 1, \"results\": []}"] {
        fs::write(&path, text).unwrap();
        run(["replay", &path]).complains(2, "it is no recording");
    }
    rewrite(&path, |name, bytes| (name != "recording.json").then_some(bytes));
    run(["replay", &path]).complains(2, "it has no recording.json");
    rewrite(&path, |name, bytes| {
        Some(if name == "recording.json" { b"{\"format\": 2}".into() } else { bytes })
    });
    run(["replay", &path]).complains(2, "its format is 2");
}

fn accidents() {
    let folder = Folder::new();
    let (path, whole) = (folder.path("run.rec"), fs::read(kept("rec")).unwrap());
    let sound = replay(kept("rec").to_str().unwrap()).unwrap();
    for place in places(whole.len()).chain(places(1000).map(|back| whole.len() - 1 - back)) {
        fs::write(&path, &whole[..place]).unwrap();
        assert_eq!(replay(&path).unwrap_err().status(), 2, "cut at {place}");
        let mut flipped = whole.clone();
        flipped[place] ^= 1 << (place % 8);
        fs::write(&path, flipped).unwrap();
        // Some bits, such as a date's, mean nothing.
        match replay(&path) {
            Ok(results) => assert_eq!(results, sound, "flipped at {place}"),
            Err(error) => assert_eq!(error.status(), 2, "flipped at {place}: {error}"),
        }
    }
}

fn broken_members() {
    let folder = Folder::new();
    let path = folder.path("run.rec");
    let refused = |member: &str, change: &dyn Fn(Vec<u8>) -> Option<Vec<u8>>, why: &str| {
        rewrite(&path, |name, bytes| if name == member { change(bytes) } else { Some(bytes) });
        let error = replay(&path).unwrap_err();
        assert!(error.status() == 2 && error.to_string().contains(why), "no `{why}` in: {error}");
    };
    let first = |member, message: &[u8], why| refused(member, &|bytes| Some([message, &bytes].concat()), why);
    let (stops, truth) = ("stops/0/stream", "truth/0/stream");
    first(stops, b"\x81\xa6memory\x92\x00\xc6\xff\xff\xff\xff", "malformed, cut short or too long");
    first(stops, b"\x81\xa6memory\x92\xcd\x0f\xff\xc4\x02ab", "spans two pages");
    first(stops, b"\x81\xa4stop\x82\xa2pc\x00\xa7general\x91\x92\x63\x00", "register does not exist");
    first(truth, b"\x81\xa7callers\x92\x00\xdd\xff\xff\xff\xff", "malformed, cut short or too long");
    first(truth, b"\x81\xa7callers\x92\x09\x90", "impossible");
    first(truth, b"\x81\xa5older\x92\x07\x00", "an era that it lacks");
    first(truth, &[&b"\x81\xa5later"[..], &[0x91; 100_000]].concat(), "malformed");
    first(truth, b"\x80", "more stops than");
    refused(stops, &|_| Some(Vec::new()), "fewer stops than");
    refused("stops/0/file-0", &|_| None, "it lacks stops/0/file-0");
    refused("truth/0/notes", &|_| None, "it lacks truth/0/notes");
}

/// With a sound checksum a change may be another run, which has other results.
fn changed_messages() {
    let folder = Folder::new();
    let (path, mut refusals) = (folder.path("run.rec"), 0);
    for member in ["stops/0/stream", "truth/0/stream"] {
        for place in places(1000) {
            rewrite(&path, |name, mut bytes| {
                if name == member {
                    let index = place * bytes.len() / 1000;
                    bytes[index] = [0xff, 0x7f, 0xcf, 0][place / 10 % 4];
                }
                Some(bytes)
            });
            let exported = Recording::open(Path::new(&path), |_| true).and_then(|it| {
                it.export(&it.runs()[0], it.runs()[0].stops / 2, Path::new(&folder.path("out")))
            });
            for error in [replay(&path).err(), exported.err()].into_iter().flatten() {
                assert_eq!(error.status(), 2, "{member} at {place}: {error}");
                refusals += 1;
            }
        }
    }
    assert!(refusals > 0);
}

fn without_truth() {
    let folder = Folder::new();
    let [whole, bare] = ["whole", "bare"].map(|name| {
        let path = folder.path(&format!("{name}.rec"));
        rewrite(&path, |member, bytes| (name == "whole" || !member.starts_with("truth/")).then_some(bytes));
        run(["export", &path, &folder.path(name), "--stop", "9"]).exits(0);
        ["core", "expected.json"].map(|file| fs::read(folder.path(&format!("{name}/{file}"))).unwrap())
    });
    assert!(bare[0] == whole[0] && bare[1] == b"null\n" && whole[1].starts_with(b"{"));
    run(["replay", &folder.path("bare.rec")]).complains(2, "has no truth");
}
