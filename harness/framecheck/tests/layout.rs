//! The workspace keeps readers apart from writers and from the truth.

mod support;

use std::collections::BTreeSet;

use cargo_metadata::{MetadataCommand, Package};

/// The workspace's crates that `name` depends on in any way, even through others.
fn reach<'a>(packages: &'a [Package], name: &str) -> BTreeSet<&'a str> {
    let package = packages.iter().find(|package| *package.name == name).unwrap();
    let direct = package
        .dependencies
        .iter()
        .filter(|dependency| dependency.path.is_some())
        .map(|dependency| dependency.name.as_str());
    direct.flat_map(|name| reach(packages, name).into_iter().chain([name])).collect()
}

#[test]
fn no_dependency_joins_the_runtimes_to_the_emitters_or_the_truth() {
    let metadata =
        MetadataCommand::new().manifest_path(support::root().join("Cargo.toml")).no_deps().exec().unwrap();
    let under = |folder| {
        let inside = metadata
            .packages
            .iter()
            .filter(|package| package.manifest_path.starts_with(metadata.workspace_root.join(folder)));
        inside.map(|package| package.name.as_str()).collect::<BTreeSet<_>>()
    };
    let (runtimes, harness) = (under("runtimes"), under("harness"));
    assert!(runtimes.len() >= 3 && reach(&metadata.packages, "framecheck").is_superset(&runtimes));
    for name in &runtimes {
        assert!(reach(&metadata.packages, name).is_disjoint(&harness), "{name} depends on the harness");
    }
    for name in harness.iter().filter(|name| **name != "framecheck") {
        assert!(reach(&metadata.packages, name).is_disjoint(&runtimes), "{name} depends on a runtime");
    }
}
