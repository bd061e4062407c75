//! A case as a tree of words, which is easy to make and to cut down.

use std::fmt::{self, Display};

/// A block of statements without blocks may be on one line if it is no longer than this.
const SHORT: usize = 72;

/// A statement, a function, or anything else at the top level.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    /// Its first word.
    pub keyword: &'static str,
    /// Its names and numbers.
    pub arguments: Vec<String>,
    /// Its keys and their values.
    pub properties: Vec<(&'static str, String)>,
    /// Its block, if it takes one.
    pub block: Option<Vec<Node>>,
}

impl Node {
    pub(super) fn new(keyword: &'static str) -> Self {
        Self { keyword, arguments: Vec::new(), properties: Vec::new(), block: None }
    }

    pub(super) fn of(keyword: &'static str, argument: impl Display) -> Self {
        Self { arguments: vec![argument.to_string()], ..Self::new(keyword) }
    }

    pub(super) fn with(mut self, key: &'static str, value: impl Display) -> Self {
        self.properties.push((key, value.to_string()));
        self
    }

    pub(super) fn around(self, block: Vec<Self>) -> Self {
        Self { block: Some(block), ..self }
    }

    fn head(&self) -> String {
        let properties = self.properties.iter().map(|(key, value)| format!("{key}={value}"));
        let words = [self.keyword.to_owned()].into_iter().chain(self.arguments.clone()).chain(properties);
        Vec::from_iter(words).join(" ")
    }
}

/// The text of `nodes`. Unless it `is_compact`, each statement has a line of its own.
pub fn text(nodes: &[Node], is_compact: bool) -> String {
    fn write(f: &mut fmt::Formatter<'_>, nodes: &[Node], indent: usize, is_compact: bool) -> fmt::Result {
        nodes.iter().try_for_each(|node| {
            write!(f, "{:indent$}{}", "", node.head())?;
            let Some(block) = &node.block else { return writeln!(f) };
            let line = (is_compact && block.iter().all(|it| it.block.is_none()))
                .then(|| Vec::from_iter(block.iter().map(Node::head)).join("; "));
            match line.filter(|line| line.len() <= SHORT) {
                Some(line) if line.is_empty() => writeln!(f, " {{ }}"),
                Some(line) => writeln!(f, " {{ {line} }}"),
                None => {
                    writeln!(f, " {{")?;
                    write(f, block, indent + 4, is_compact)?;
                    writeln!(f, "{:indent$}}}", "")
                }
            }
        })
    }
    fmt::from_fn(|f| write(f, nodes, 0, is_compact)).to_string()
}

/// Takes out the node that starts on `line` of the text that is not compact, with its `else` or
/// `catch`. Otherwise it returns how many lines are left to go.
pub(super) fn remove_line(nodes: &mut Vec<Node>, mut line: u32) -> Result<(), u32> {
    for index in 0..nodes.len() {
        if line == 1 {
            let has_sequel =
                nodes.get(index + 1).is_some_and(|next| ["else", "catch"].contains(&next.keyword));
            nodes.drain(index..=index + usize::from(has_sequel));
            return Ok(());
        }
        line = match nodes[index].block.as_mut().map(|block| remove_line(block, line.saturating_sub(1))) {
            Some(Ok(())) => return Ok(()),
            Some(Err(left)) => left.saturating_sub(1),
            None => line.saturating_sub(1),
        };
    }
    Err(line)
}
