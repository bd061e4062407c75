//! Cuts a failing case down, one small change at a time, for as long as it still fails.

use std::collections::HashSet;

use framecheck_synth::random::{Node, text};

/// No more cases than this are tried. An unwinder that hangs makes each take long.
const MOST_TRIES: usize = 3000;

/// The text of a small case that `fails`, given that `nodes` does.
pub fn shrink(mut nodes: Vec<Node>, fails: &mut dyn FnMut(&str) -> bool) -> String {
    let mut tried = HashSet::from([text(&nodes, false)]);
    let mut is_better = |nodes: &[Node]| {
        let text = text(nodes, false);
        tried.len() < MOST_TRIES && tried.insert(text.clone()) && fails(&text)
    };
    let mut has_changed = true;
    while std::mem::take(&mut has_changed) {
        let mut index = 0;
        while let Some(path) = paths(&nodes).into_iter().nth(index) {
            match simpler(&nodes, &path).into_iter().find(|it| is_better(it)) {
                Some(smaller) => (nodes, has_changed) = (smaller, true),
                None => index += 1,
            }
        }
    }
    // Lines are the positions of inlined frames, so a failure may depend on them.
    Some(text(&nodes, true)).filter(|compact| fails(compact)).unwrap_or_else(|| text(&nodes, false))
}

/// The indices that lead to each node, with outer ones first.
fn paths(nodes: &[Node]) -> Vec<Vec<usize>> {
    let inner = nodes.iter().enumerate().flat_map(|(index, node)| {
        let paths = paths(node.block.as_deref().unwrap_or_default());
        paths.into_iter().map(move |path| [vec![index], path].concat())
    });
    (0..nodes.len()).rev().map(|index| vec![index]).chain(inner).collect()
}

fn at<'a>(nodes: &'a [Node], path: &[usize]) -> &'a Node {
    match path {
        [first, rest @ ..] if !rest.is_empty() => {
            at(nodes[*first].block.as_deref().unwrap_or_default(), rest)
        }
        _ => &nodes[path[0]],
    }
}

/// `nodes`, with `new` in the place of the one at `path`.
fn replaced(nodes: &[Node], path: &[usize], new: Vec<Node>) -> Vec<Node> {
    let mut nodes = nodes.to_vec();
    let mut block = &mut nodes;
    for index in &path[..path.len() - 1] {
        block = block[*index].block.get_or_insert_default();
    }
    let index = path[path.len() - 1];
    block.splice(index..=index, new);
    nodes
}

fn functions(nodes: &[Node]) -> Vec<&Node> {
    let in_libraries =
        nodes.iter().filter(|it| it.keyword == "library").flat_map(|it| it.block.iter().flatten());
    nodes.iter().chain(in_libraries).filter(|it| it.keyword == "fn").collect()
}

/// Takes out all that names a function which is gone, and each `else` or `catch` that follows nothing.
fn tidy(mut nodes: Vec<Node>) -> Vec<Node> {
    fn visit(block: &mut Vec<Node>, defined: &HashSet<String>) {
        let mut previous = "";
        block.retain_mut(|node| {
            node.properties.retain(|(key, name)| !["reuses", "in"].contains(key) || defined.contains(name));
            node.block.iter_mut().for_each(|inner| visit(inner, defined));
            let stays = match node.keyword {
                "call" | "tail-call" | "compile" | "free" | "signal" => defined.contains(&node.arguments[0]),
                "else" => previous == "if",
                "catch" => previous == "try",
                "library" => node.block.iter().any(|inner| !inner.is_empty()),
                _ => true,
            };
            previous = node.keyword;
            stays
        });
    }
    let defined = functions(&nodes).iter().map(|function| function.arguments[0].clone()).collect();
    visit(&mut nodes, &defined);
    nodes
}

/// The cases that differ from `nodes` at `path`, the smallest first.
fn simpler(nodes: &[Node], path: &[usize]) -> Vec<Vec<Node>> {
    let node = at(nodes, path);
    let mut cases = vec![replaced(nodes, path, Vec::new())];
    if node.keyword == "fn" {
        cases.extend(bypassed(nodes, path));
    } else {
        cases.extend(node.block.clone().map(|block| replaced(nodes, path, block)));
    }
    cases.extend(plainer(node).map(|new| replaced(nodes, path, vec![new])));
    cases.into_iter().map(tidy).collect()
}

/// The function at `path` takes the place of each other one, or its body that of each call of it.
fn bypassed(nodes: &[Node], path: &[usize]) -> Vec<Vec<Node>> {
    let (function, rest) = (at(nodes, path), replaced(nodes, path, Vec::new()));
    let moves = paths(&rest).into_iter().filter_map(|path| {
        let other = at(&rest, &path);
        let new = match other.keyword {
            "fn" => vec![Node { arguments: other.arguments.clone(), ..function.clone() }],
            "call" | "tail-call" if other.arguments == function.arguments => function.block.clone()?,
            _ => return None,
        };
        Some(replaced(&rest, &path, new))
    });
    moves.collect()
}

/// `node` with a property or a held value less, or with a smaller number.
fn plainer(node: &Node) -> impl Iterator<Item = Node> {
    let lower = |word: &String| {
        let numbers = word
            .parse::<u32>()
            .into_iter()
            .flat_map(|number| [1, number / 2].into_iter().filter(move |it| *it < number));
        Vec::from_iter(numbers.map(|number| number.to_string()))
    };
    let mut nodes = Vec::new();
    let mut change = |change: &dyn Fn(&mut Node)| change(nodes.push_mut(node.clone()));
    for (index, (_, value)) in node.properties.iter().enumerate() {
        change(&|node| drop(node.properties.remove(index)));
        lower(value).iter().for_each(|number| change(&|node| node.properties[index].1.clone_from(number)));
    }
    for (index, argument) in node.arguments.iter().enumerate() {
        if node.arguments.len() > 1 {
            change(&|node| drop(node.arguments.remove(index)));
        }
        lower(argument).iter().for_each(|number| change(&|node| node.arguments[index].clone_from(number)));
    }
    nodes.into_iter()
}
