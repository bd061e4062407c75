//! Finds cases: in the binary, and in the user's files.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use framecheck_synth::Case;
use include_dir::{Dir, include_dir};
use walkdir::WalkDir;

use crate::{Error, printable};

static BUILT_IN: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/cases");

/// A case's source.
#[derive(Clone, Debug)]
pub struct CaseFile {
    /// Its name in results: its path without `.kdl`.
    pub name: String,
    /// What names it on the command line.
    pub argument: String,
    /// Its text.
    pub text: String,
}

impl CaseFile {
    /// Parses and checks it.
    ///
    /// # Errors
    /// Points at the first mistake.
    pub fn parse(&self) -> Result<Case, Error> {
        Ok(Case::parse(&printable(&self.argument), &self.text)?)
    }

    /// The first sentence of the comment that it opens with.
    pub fn summary(&self) -> String {
        let comment: Vec<_> =
            self.text.lines().map_while(|line| line.strip_prefix("//")).map(str::trim).collect();
        comment.join(" ").split_inclusive(". ").next().unwrap_or_default().trim_end().to_owned()
    }

    fn read(path: &Path) -> Result<Self, Error> {
        let limited = |file: File| io::read_to_string(file.take(Case::LARGEST as u64 + 1));
        let text = File::open(path).and_then(limited).map_err(|error| Error::file("read", path, &error))?;
        let argument = path.display().to_string();
        Ok(Self { name: argument.strip_suffix(".kdl").unwrap_or(&argument).to_owned(), argument, text })
    }
}

fn is_case(path: &Path) -> bool {
    let hidden = path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
    !hidden && path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("kdl"))
}

/// The built-in suite, in the order of its names.
pub fn built_in_cases() -> Vec<CaseFile> {
    let files = BUILT_IN.dirs().flat_map(Dir::files).filter(|file| is_case(file.path()));
    let mut cases: Vec<_> = files
        .map(|file| {
            let name = file.path().with_extension("").display().to_string();
            CaseFile {
                argument: name.clone(),
                name,
                text: String::from_utf8_lossy(file.contents()).into_owned(),
            }
        })
        .collect();
    cases.sort_by(|a, b| a.name.cmp(&b.name));
    cases
}

/// The cases in these files and folders, each once. A path that does not exist
/// may name a built-in case or folder. No paths mean the built-in suite.
///
/// # Errors
/// Fails if a path is unreadable or holds no case.
pub fn find_cases(paths: &[PathBuf]) -> Result<Vec<CaseFile>, Error> {
    if paths.is_empty() {
        return Ok(built_in_cases());
    }
    let mut cases = Vec::new();
    for path in paths {
        cases.extend(if path.is_dir() {
            in_folder(path)?
        } else if path.exists() {
            vec![CaseFile::read(path)?]
        } else {
            built_in_under(path)?
        });
    }
    let mut seen = HashSet::new();
    cases.retain(|case| seen.insert(case.argument.clone()));
    Ok(cases)
}

fn in_folder(folder: &Path) -> Result<Vec<CaseFile>, Error> {
    let mut cases = Vec::new();
    for entry in WalkDir::new(folder).follow_links(true).sort_by_file_name() {
        let entry =
            entry.map_err(|error| Error::Input(format!("cannot read {}: {error}", folder.display())))?;
        if entry.file_type().is_file() && is_case(entry.path()) {
            cases.push(CaseFile::read(entry.path())?);
        }
    }
    if cases.is_empty() {
        return Err(Error::Input(format!("{} holds no .kdl file", folder.display())));
    }
    Ok(cases)
}

fn built_in_under(path: &Path) -> Result<Vec<CaseFile>, Error> {
    let all = built_in_cases();
    let wanted = path.display().to_string();
    let found: Vec<_> = all
        .iter()
        .filter(|case| !wanted.is_empty() && Path::new(&case.name).starts_with(path))
        .cloned()
        .collect();
    if !found.is_empty() {
        return Ok(found);
    }
    let nearest = all.iter().map(|case| (strsim::damerau_levenshtein(&wanted, &case.name), &case.name)).min();
    let hint = match nearest {
        Some((..=3, name)) => format!("did you mean {name}?"),
        _ => "`framecheck list cases` names the built-in ones".into(),
    };
    Err(Error::Input(format!("{wanted} is no file, folder or built-in case; {hint}")))
}
