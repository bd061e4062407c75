//! Rebuilds the built-in suite when a case is added or changed.

fn main() {
    println!("cargo::rerun-if-changed=cases/");
}
