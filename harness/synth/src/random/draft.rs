//! Writes the draft of a random case.

use std::ops::{Range, RangeInclusive};

use rand::Rng;
use rand::rngs::Xoshiro256PlusPlus;

use super::Node;
use crate::{Case, Dialect};

/// What only some dialects have.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Ability {
    Interpreter,
    Alloca,
    TailCall,
    Exit,
    Stubs,
    Fill,
    Exceptions,
    Suspend,
    Tracing,
}

const EXAMPLES: [(Ability, &str); 9] = [
    (Ability::Interpreter, "deoptimise"),
    (Ability::Alloca, "alloca 8"),
    (Ability::TailCall, "tail-call g"),
    (Ability::Exit, "exit"),
    (Ability::Stubs, "copy 1"),
    (Ability::Fill, "fill 16"),
    (Ability::Exceptions, "try { throw }"),
    (Ability::Suspend, "suspend"),
    (Ability::Tracing, "bridge { work 1 }"),
];
const TRUE: &str = "#true";
const FALSE: &str = "#false";
/// Bounds the length of a run. A signal at each instruction makes each step ten times as long.
const STEPS: u64 = 120;
const STEPS_WITH_SIGNALS: u64 = 30;
/// More than the 128 frames at which several profilers stop.
const DEEP: RangeInclusive<u32> = 130..=140;

#[derive(Clone, Default)]
pub(super) struct Abilities(Vec<Ability>);

impl Abilities {
    pub fn of(dialect: &'static Dialect) -> Self {
        let has = |(_, example): &&(_, &str)| {
            let case =
                Case::parse("example", &format!("fn main {{ call f }}; fn f {{ {example} }}; fn g {{ }}"));
            case.is_ok_and(|case| dialect.obstacle(&case).is_none())
        };
        Self(EXAMPLES.iter().filter(has).map(|(ability, _)| *ability).collect())
    }
}

/// Where a statement stands.
#[derive(Clone, Copy, Default)]
struct Place {
    function: usize,
    depth: u32,
    is_native: bool,
    is_inlined: bool,
    is_bridge: bool,
}

pub(super) struct Draft<'a> {
    random: &'a mut Xoshiro256PlusPlus,
    /// What the file at hand may use.
    abilities: Abilities,
    /// The numbers of its functions.
    own: Range<usize>,
    /// How many of a hundred chances at a hint are taken.
    hints: u32,
    /// The functions that are to take another's address, and that other.
    reuses: Vec<(usize, usize)>,
}

fn name(function: usize) -> String {
    if function == 0 { "main".into() } else { format!("f{function}") }
}

fn call(function: usize) -> Node {
    Node::of("call", name(function))
}

impl<'a> Draft<'a> {
    /// Returns the top level, and the most steps that it should take.
    pub fn write(random: &'a mut Xoshiro256PlusPlus, abilities: &[Abilities; 4]) -> (Vec<Node>, u64) {
        let mut draft =
            Self { random, abilities: Abilities::default(), own: 0..0, hints: 0, reuses: Vec::new() };
        draft.hints = draft.pick(&[5, 20, 40]);
        let (libraries, handlers) =
            (draft.pick(&[0, 0, 0, 0, 0, 0, 1, 1, 2, 3]), draft.pick(&[0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 2]));
        let most = if libraries + handlers == 0 { 5 } else { 3 };
        let mut nodes = draft.file(&abilities[0], false, most, libraries > 0);
        let mut runtimes = vec![1, 2, 3];
        for number in 0..libraries {
            let (library, has_next) = (Node::of("library", format!("lib{number}")), number + 1 < libraries);
            nodes.push(if draft.chance(60) {
                let runtime = runtimes.remove(draft.index(runtimes.len()));
                library.with("runtime", runtime).around(draft.file(&abilities[runtime], false, 2, has_next))
            } else {
                draft.c_library(library, has_next)
            });
        }
        for number in 0..handlers {
            let (inside, mut signal) = (draft.index(draft.own.end), Node::of("signal", name(draft.own.end)));
            if number > 0 {
                signal = signal.with("in", name(draft.own.start));
            } else if handlers > 1 || draft.chance(60) {
                signal = signal.with("in", name(inside));
            }
            draft.hints = draft.hints.min(20);
            let handler = vec![draft.function(draft.own.end, Some("native"), vec![Node::of("work", 1)])];
            draft.own = draft.own.end..draft.own.end + 1;
            nodes.extend([
                draft.with_stack(Node::of("library", format!("handler{number}"))).around(handler),
                signal,
            ]);
        }
        let mut most_steps = if handlers == 0 { STEPS } else { STEPS_WITH_SIGNALS };
        if handlers == 0 && draft.between(1..=200) == 1 {
            let depth = draft.between(DEEP);
            let again = Node::new("if").with("first", depth).around(vec![call(draft.own.end)]);
            nodes[0].block.iter_mut().for_each(|main| main.insert(0, call(draft.own.end)));
            nodes.push(Node::of("fn", name(draft.own.end)).around(vec![again]));
            most_steps += 2 * u64::from(depth);
        }
        nodes.extend(draft.chance(20).then(|| Node::of("unwind-tables", FALSE)));
        (nodes, most_steps)
    }

    /// rand's own ranges depend on the word size and on its release.
    fn between(&mut self, range: RangeInclusive<u32>) -> u32 {
        range.start() + self.random.next_u32() % (range.end() - range.start() + 1)
    }

    fn index(&mut self, count: usize) -> usize {
        self.between(0..=count as u32 - 1) as usize
    }

    fn chance(&mut self, percent: u32) -> bool {
        self.between(1..=100) <= percent
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.index(choices.len())]
    }

    fn can(&self, ability: Ability) -> bool {
        self.abilities.0.contains(&ability)
    }

    /// Gives `node` the property now and then.
    fn hint<T: Copy + std::fmt::Display>(&mut self, node: Node, key: &'static str, values: &[T]) -> Node {
        if self.chance(self.hints) { node.with(key, self.pick(values)) } else { node }
    }

    fn with_stack(&mut self, library: Node) -> Node {
        if self.chance(50) { library.with("stack", self.pick(&["below", "above"])) } else { library }
    }

    fn c_library(&mut self, library: Node, has_next: bool) -> Node {
        let functions = self.file(&Abilities(vec![Ability::Alloca, Ability::TailCall]), true, 2, has_next);
        self.with_stack(library).around(functions)
    }

    /// The functions of the program or of a library. If there is a next library, the last calls that.
    fn file(&mut self, abilities: &Abilities, is_c: bool, most: u32, has_next: bool) -> Vec<Node> {
        let first = self.own.end;
        self.own = first..first + self.between(most / 2..=most) as usize + usize::from(has_next && !is_c);
        let kept = abilities.0.iter().filter(|it| self.chance(60) && (first == 0 || **it != Ability::Exit));
        self.abilities = Abilities(kept.copied().collect());
        let tiers = ["optimising", "baseline", "native", "interpreted", "interpreted"];
        let tiers = &tiers[..if self.can(Ability::Interpreter) { 5 } else { 3 }];
        let numbers = self.own.clone();
        let function = |number: usize| {
            let is_last = number + 1 == self.own.end;
            let tier = if is_c || (is_last && has_next) {
                Some("native")
            } else {
                self.chance(45).then(|| self.pick(tiers))
            };
            let is_reusing = self.reuses.iter().any(|(own, _)| *own == number);
            let tier = if is_reusing && !(is_last && has_next) { Some("interpreted") } else { tier };
            let place = Place { function: number, is_native: tier == Some("native"), ..Place::default() };
            let mut body = self.block(place);
            if is_last && has_next {
                body.insert(0, call(number + 1));
            } else if !is_last && !self.reuses.iter().any(|(own, _)| *own == number + 1) {
                let next = self.call(number + 1);
                body.insert(0, if self.chance(30) { self.inline(next) } else { next });
            }
            body.extend(self.chance(25).then(|| self.ending(place)).flatten().unwrap_or_default());
            if number == first && self.can(Ability::Exceptions) {
                body = vec![Node::new("try").around(body)];
            }
            self.function(number, tier, body)
        };
        numbers.map(function).collect()
    }

    fn function(&mut self, number: usize, tier: Option<&str>, body: Vec<Node>) -> Node {
        let mut node = Node::of("fn", name(number)).around(body);
        node.properties.extend(tier.map(|tier| ("tier", tier.into())));
        let reused = self.reuses.iter().find(|(own, _)| *own == number && tier == Some("interpreted"));
        node.properties.extend(reused.map(|(_, other)| ("reuses", name(*other))));
        node = self.hint(
            node,
            "frame",
            &[4, 8, 16, 24, 48, 100, 128, 136, 264, 500, 520, 1032, 4096, 5000, 9000, 40_000],
        );
        node = self.hint(node, "saves", &[1, 2, 3, 5, 12]);
        node = self.hint(node, "align", &[8, 16, 32, 64, 256]);
        for key in ["frame-pointer", "probe", "shrink-wrap", "sign-return", "thumb", "synchronized"] {
            node = self.hint(node, key, &[TRUE]);
        }
        ["unwind-table", "wrapper"].into_iter().fold(node, |node, key| self.hint(node, key, &[FALSE]))
    }

    fn block(&mut self, outer: Place) -> Vec<Node> {
        let (place, count) = (
            Place { depth: outer.depth + 1, ..outer },
            self.between(1..=if outer.depth == 0 { 3 } else { 2 }),
        );
        (0..count).flat_map(|_| self.statement(place)).collect()
    }

    /// A later function of the same file.
    fn callee(&mut self, place: Place) -> Option<usize> {
        let later = self.own.end - place.function - 1;
        (later > 0).then(|| place.function + 1 + self.index(later))
    }

    fn inline(&mut self, statement: Node) -> Node {
        Node::of("inline", self.pick(&["a", "b", "c"])).around(vec![statement])
    }

    fn call(&mut self, callee: usize) -> Node {
        let node = match self.index(10) {
            0 => call(callee).with("indirect", TRUE),
            1 => call(callee).with("patchable", TRUE),
            2..=4 if self.can(Ability::Stubs) => call(callee)
                .with("via", self.pick(&["vtable", "itable", "inline-cache", "method-handle", "resolver"])),
            _ => call(callee),
        };
        self.hint(node, "args", &[1, 2, 3, 6, 13, 20])
    }

    /// One statement, or a few that belong together.
    fn statement(&mut self, place: Place) -> Vec<Node> {
        loop {
            let drawn = match self.index(3) {
                0 => self.simple(place).map(|node| vec![node]),
                1 if place.depth < 3 => self.compound(place),
                _ => self.calling(place),
            };
            if let Some(nodes) = drawn {
                return nodes;
            }
        }
    }

    fn simple(&mut self, place: Place) -> Option<Node> {
        let (is_managed, has_frame) = (!place.is_native, !place.is_native && !place.is_inlined);
        Some(match self.index(16) {
            0..=4 => Node::of("work", self.between(1..=3)),
            5 => Node::new("safepoint"),
            6 => Node::new("interrupt"),
            7 if self.chance(30) => Node::of("sleep", 0),
            8 if self.can(Ability::Alloca) => Node::of("alloca", self.pick(&[1, 24, 200, 5000])),
            9 if self.can(Ability::Stubs) => Node::of("copy", self.between(1..=9)),
            10 if self.can(Ability::Fill) => Node::of("fill", self.between(16..=24)),
            11 | 12 if self.can(Ability::Interpreter) && is_managed => Node::new("deoptimise"),
            13 | 14 if self.can(Ability::Interpreter) && has_frame => Node::new("invalidate"),
            15 if self.can(Ability::Suspend) && has_frame => Node::new("suspend"),
            _ => return None,
        })
    }

    fn compound(&mut self, place: Place) -> Option<Vec<Node>> {
        Some(match self.index(9) {
            0 | 1 => {
                let name =
                    self.pick(&["a".into(), "b".into(), "c".into(), name(place.function)].each_ref()).clone();
                vec![Node::of("inline", name).around(self.block(Place { is_inlined: true, ..place }))]
            }
            2 | 3 => {
                let count = self.pick(&[0, 1, 2, 2, 2, 3, 3]);
                let mut node = Node::of("loop", count).around(self.block(place));
                let is_plain = !(place.is_native || place.is_inlined || place.is_bridge);
                if count > 1 && is_plain && self.can(Ability::Interpreter) && self.chance(60) {
                    node = node.with("osr", self.between(1..=count - 1));
                    node = self.hint(node, "tier", &["baseline"]);
                }
                vec![node]
            }
            4 | 5 => {
                let mut blocks = [self.block(place), self.block(place)];
                let leaving = self.index(4);
                blocks
                    .get_mut(leaving)
                    .into_iter()
                    .for_each(|block| block.extend(self.ending(place).into_iter().flatten()));
                let [mut then, otherwise] = blocks;
                if self.chance(15) {
                    then = vec![Node::new("return")];
                }
                let test = self.test().around(then);
                [test]
                    .into_iter()
                    .chain(self.chance(40).then(|| Node::new("else").around(otherwise)))
                    .collect()
            }
            6 => {
                let kinds = ["register", "register", "slot", "address", "pointer", "7", "-5000000000"];
                let arguments = (0..self.between(1..=4)).map(|_| self.pick(&kinds).into()).collect();
                vec![Node { arguments, ..Node::new("hold") }.around(self.block(place))]
            }
            7 if self.can(Ability::Exceptions) => {
                let mut body = self.block(place);
                body.extend(self.chance(30).then(|| self.throw()));
                let handler = self.chance(60).then(|| Node::new("catch").around(self.block(place)));
                [Node::new("try").around(body)].into_iter().chain(handler).collect()
            }
            8 if self.can(Ability::Tracing) && !place.is_native => {
                let bridge = Node::new("bridge").around(self.block(Place { is_bridge: true, ..place }));
                let bridge = if self.chance(40) { bridge.with("lazy", TRUE) } else { bridge };
                vec![self.hint(bridge, "guard-in", &["a", "b"])]
            }
            _ => return None,
        })
    }

    fn test(&mut self) -> Node {
        let (key, limit) =
            self.pick(&[("first", 1), ("first", 1), ("first", 2), ("after", 1), ("every", 1), ("every", 2)]);
        self.hint(Node::new("if").with(key, limit), "cold", &[TRUE])
    }

    fn calling(&mut self, place: Place) -> Option<Vec<Node>> {
        let is_tracing = self.can(Ability::Tracing);
        Some(match (self.index(12), self.callee(place)) {
            (0, _) => {
                let older = self.own.start + self.index(place.function - self.own.start + 1);
                vec![Node::new("if").with("first", self.between(1..=2)).around(vec![self.call(older)])]
            }
            (1, Some(callee)) if is_tracing && !place.is_native => {
                let body = vec![Node::of("work", 1), call(callee).with("continues", TRUE)];
                vec![Node::of("inline", name(callee)).around(body)]
            }
            (2, Some(callee)) if is_tracing => {
                let [first, second] = self
                    .pick(&[["free", "compile"], ["compile", "free"]])
                    .map(|it| Node::of(it, name(callee)));
                vec![first, self.call(callee), second, self.call(callee)]
            }
            (3, Some(callee)) if is_tracing && callee + 1 < self.own.end => {
                let [old, new] = [callee, callee + 1];
                self.reuses.push((new, old));
                let swap = |from, to| [Node::of("free", name(from)), Node::of("compile", name(to)), call(to)];
                [call(old)].into_iter().chain(swap(old, new)).chain(swap(new, old)).collect()
            }
            (4..=8, Some(callee)) => vec![self.call(callee)],
            _ => return None,
        })
    }

    fn throw(&mut self) -> Node {
        if self.chance(30) { Node::new("throw").with("implicit", TRUE) } else { Node::new("throw") }
    }

    /// What leaves a block for good.
    fn ending(&mut self, place: Place) -> Option<Vec<Node>> {
        Some(match (self.index(8), self.callee(place)) {
            (0, _) => vec![Node::new("return")],
            (1..=3, _) if self.can(Ability::Exceptions) => vec![self.throw()],
            (4 | 5, Some(callee)) if self.can(Ability::TailCall) => {
                vec![self.hint(Node::of("tail-call", name(callee)), "indirect", &[TRUE])]
            }
            (6, None) if self.can(Ability::Exit) => vec![Node::new("exit")],
            (7, Some(callee)) if self.can(Ability::Exit) || self.can(Ability::Exceptions) => {
                vec![call(callee), Node::new("unreachable")]
            }
            _ => return None,
        })
    }
}
