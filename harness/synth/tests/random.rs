//! Random cases are the same everywhere, and use the whole language.

use std::collections::BTreeSet;

use framecheck_synth::DIALECTS;
use framecheck_synth::random::{Generator, Node, text};

/// The cross builds run this too.
#[test]
fn a_seed_gives_the_same_cases_on_every_target() {
    let texts = |seed| {
        let cases =
            DIALECTS.iter().zip(1..).map(|(dialect, number)| Generator::new(dialect).case(seed, number));
        String::from_iter(cases.map(|(_, nodes)| text(&nodes, false)))
    };
    let sum = texts(7).bytes().fold(0_u32, |sum, byte| sum.wrapping_mul(31).wrapping_add(byte.into()));
    assert_eq!(sum, 2_965_786_257);
    assert_ne!(texts(7), texts(8));
}

fn words(nodes: &[Node], found: &mut BTreeSet<String>) {
    for node in nodes {
        found.insert(node.keyword.into());
        found.extend(node.properties.iter().map(|(key, _)| (*key).into()));
        words(node.block.as_deref().unwrap_or_default(), found);
    }
}

/// The manual's tables have a row for each word.
#[test]
#[cfg_attr(not(target_arch = "x86_64"), ignore = "it is slow in an emulator, and the cases are the same")]
fn every_statement_and_property_comes_up() {
    let mut found = BTreeSet::from(["expect".to_owned(), "visit".into()]);
    for versions in DIALECTS.chunk_by(|a, b| a.runtime == b.runtime) {
        let generator = Generator::new(&versions[0]);
        (1..=150).for_each(|number| words(&generator.case(0, number).1, &mut found));
    }
    let manual =
        std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/cases.md")).unwrap();
    let rows = manual
        .split("### Replacing frames")
        .next()
        .unwrap()
        .lines()
        .filter_map(|line| line.strip_prefix("| `"));
    let forms = rows.flat_map(|row| row.split('`').next().unwrap().split([' ', '[']).enumerate());
    let listed =
        BTreeSet::from_iter(forms.filter_map(|(index, word)| {
            word.split_once('=').map(|it| it.0).or((index == 0).then_some(word))
        }));
    let missing = Vec::from_iter(listed.iter().filter(|word| !found.contains(**word)));
    assert!(listed.len() > 50 && missing.is_empty(), "{missing:?} of {listed:?}");
}
