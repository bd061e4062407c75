//! Builds the case tree from KDL.

use std::collections::HashMap;
use std::mem::replace;
use std::thread;

use kdl::{KdlEntry, KdlNode, KdlValue};
use miette::SourceSpan;

use super::node::Node;
use super::{
    Action, Case, CaseError, Condition, Dispatch, Function, Held, Interruption, Library, Name, Osr, Profile,
    Side, Site, Source, Statement, Survey, Tier, Way, code, statements, syntax,
};
use crate::elf::Bases;

const STATEMENTS: [&str; 26] = [
    "work",
    "inline",
    "loop",
    "if",
    "else",
    "hold",
    "call",
    "tail-call",
    "return",
    "exit",
    "unreachable",
    "alloca",
    "safepoint",
    "sleep",
    "copy",
    "fill",
    "try",
    "catch",
    "throw",
    "deoptimise",
    "invalidate",
    "interrupt",
    "suspend",
    "bridge",
    "compile",
    "free",
];
/// The compilers come first.
const TIERS: [(&str, Tier); 4] = [
    ("baseline", Tier::Baseline),
    ("optimising", Tier::Optimising),
    ("interpreted", Tier::Interpreted),
    ("native", Tier::Native),
];
const DISPATCHES: [(&str, Dispatch); 5] = [
    ("vtable", Dispatch::Vtable),
    ("itable", Dispatch::Itable),
    ("inline-cache", Dispatch::InlineCache),
    ("method-handle", Dispatch::MethodHandle),
    ("resolver", Dispatch::Resolver),
];
const HELD: [(&str, Held); 4] = [
    ("register", Held::Register),
    ("slot", Held::Slot),
    ("address", Held::Address),
    ("pointer", Held::Pointer),
];
const SIDES: [(&str, Side); 2] = [("below", Side::Below), ("above", Side::Above)];
const LARGEST_COUNT: u32 = 10_000_000;
const LARGEST_FRAME: u32 = 16 << 20;
const MOST_HELD: usize = 1000;

/// An `expect` line.
pub(super) struct Expect {
    pub span: SourceSpan,
    pub inside: Name,
    pub visit: u32,
    /// Newest first.
    pub stack: Vec<Name>,
}

pub(super) fn parse(source: Source) -> Result<(Case, Vec<Expect>), CaseError> {
    if source.text().len() > Case::LARGEST {
        return Err(
            source.error((0, 0).into(), format!("a case may have at most {} MiB", Case::LARGEST >> 20))
        );
    }
    let prepared = syntax::prepare(&source)?;
    // The KDL parser takes much stack for each level of nesting.
    let stack = (1 << 20) + (prepared.depth << 16);
    thread::scope(|scope| {
        let parser = thread::Builder::new()
            .stack_size(stack)
            .spawn_scoped(scope, || parse_document(&source, &prepared.parse(&source)?));
        let parser = parser
            .map_err(|error| source.error((0, 0).into(), format!("cannot start the parser: {error}")))?;
        parser.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

fn parse_document(source: &Source, document: &KdlNode) -> Result<(Case, Vec<Expect>), CaseError> {
    let mut parser = Parser {
        source,
        names: Vec::new(),
        ids: HashMap::new(),
        callees: HashMap::new(),
        conditions: 0,
        sites: 0,
        libraries: Vec::new(),
        held: 0,
        is_native: false,
        is_inlined: false,
    };
    let (mut definitions, mut expects, mut unwind_tables) = (Vec::new(), Vec::new(), true);
    let mut signals = Vec::new();
    for mut node in Node::new(source, document).block().iter().map(|node| Node::new(source, node)) {
        match node.keyword() {
            "fn" => definitions.push((parser.declare(&mut node)?, node, None)),
            "library" => {
                for mut node in parser.library(&mut node)? {
                    definitions.push((parser.declare(&mut node)?, node, Some(parser.libraries.len() - 1)));
                }
            }
            "signal" => signals.push(node),
            "expect" => expects.push(node),
            "unwind-tables" => {
                let entry = node.argument("`#true` or `#false`")?;
                unwind_tables = node.boolean(entry)?;
                node.finish()?;
            }
            other => {
                return Err(node
                    .error(format!("`{other}` cannot stand at the top level"))
                    .suggest(other, ["fn", "library", "signal", "expect", "unwind-tables"]));
            }
        }
    }
    let functions = definitions
        .into_iter()
        .map(|(name, node, library)| parser.function(name, node, library, unwind_tables));
    let functions: Vec<_> = functions.collect::<Result<_, _>>()?;
    code::check_reuse(source, &functions)?;
    code::check_continuations(source, &functions)?;
    let main = *parser
        .callees
        .get("main")
        .ok_or_else(|| source.error((0, 0).into(), "the case has no `fn main`"))?;
    let expects = expects.into_iter().map(|node| parser.expect(node)).collect::<Result<_, _>>()?;
    let signals = signals.into_iter().map(|node| parser.signal(node)).collect::<Result<_, _>>()?;
    let Parser { names, conditions, sites, libraries, .. } = parser;
    let case = Case {
        source: source.clone(),
        names,
        functions,
        main,
        libraries,
        signals,
        own: None,
        runs: 1,
        bases: Bases::default(),
        conditions,
        sites,
        survey: Survey::default(),
        steps: 0,
        profile: Profile::default(),
        unmet: Vec::new(),
    };
    Ok((case, expects))
}

struct Parser<'a> {
    source: &'a Source,
    names: Vec<String>,
    ids: HashMap<&'a str, Name>,
    callees: HashMap<&'a str, usize>,
    conditions: usize,
    sites: usize,
    libraries: Vec<Library>,
    /// How many values the enclosing `hold`s have.
    held: usize,
    /// Whether the statement at hand is in a native function, and in an `inline`.
    is_native: bool,
    is_inlined: bool,
}

impl<'a> Parser<'a> {
    fn intern(&mut self, text: &'a str) -> Name {
        *self.ids.entry(text).or_insert_with(|| {
            self.names.push(text.to_owned());
            Name(self.names.len() - 1)
        })
    }

    fn new_site(&mut self) -> Site {
        self.sites += 1;
        Site(self.sites - 1)
    }

    fn declare(&mut self, node: &mut Node<'a>) -> Result<Name, CaseError> {
        let entry = node.argument("a name")?;
        let text = node.name(entry)?;
        if self.callees.insert(text, self.callees.len()).is_some() {
            return Err(self.source.error(entry.span(), format!("`{text}` is defined twice")));
        }
        Ok(self.intern(text))
    }

    /// Adds a library, and returns its functions.
    fn library(&mut self, node: &mut Node<'a>) -> Result<Vec<Node<'a>>, CaseError> {
        let entry = node.argument("a name")?;
        let name = node.name(entry)?;
        let is_plain = name.len() <= 64 && name.chars().all(|c| c.is_alphanumeric() || "-_".contains(c));
        if !is_plain || self.libraries.iter().any(|other| other.name == name) {
            let rule = "a library needs a name of its own, of up to 64 bytes of letters, digits, `-` and `_`";
            return Err(self.source.error(entry.span(), rule));
        }
        self.libraries.push(Library {
            name: name.into(),
            span: node.span(),
            entry: self.callees.len(),
            runtime: node.number_property("runtime", 1..=3)?,
            stack: node.choice("stack", &SIDES)?,
            is_handler: false,
            calls: 0,
        });
        let functions = Vec::from_iter(node.block().iter().map(|node| Node::new(self.source, node)));
        node.finish()?;
        match functions.iter().find(|it| it.keyword() != "fn").or(functions.is_empty().then_some(node)) {
            Some(other) => Err(other.error("a library holds one `fn` or more, and nothing else")),
            None => Ok(functions),
        }
    }

    fn signal(&self, mut node: Node<'a>) -> Result<Interruption, CaseError> {
        let handler = self.callee(&mut node)?;
        let inside = node.property("in").map(|entry| self.look_up(&node, entry, &self.callees, "`fn`"));
        node.finish()?;
        Ok(Interruption { span: node.span(), handler, inside: inside.transpose()? })
    }

    fn function(
        &mut self,
        name: Name,
        mut node: Node<'a>,
        library: Option<usize>,
        unwind_tables: bool,
    ) -> Result<Function, CaseError> {
        let align = node.number_property("align", 1..=4096)?.unwrap_or(1);
        if !align.is_power_of_two() {
            return Err(node.error("`align` takes a power of two"));
        }
        let is_c = library.is_some_and(|index| self.libraries[index].runtime.is_none());
        let tiers = if is_c { &TIERS[3..] } else { &TIERS };
        let tier = node.choice("tier", tiers)?.unwrap_or(if is_c { Tier::Native } else { Tier::Optimising });
        self.is_native = tier == Tier::Native;
        let function = Function {
            name,
            site: self.new_site(),
            tier,
            library,
            span: node.span(),
            line: self.source.line(node.span()),
            frame: node.number_property("frame", 0..=LARGEST_FRAME)?.unwrap_or(0),
            frame_pointer: node.flag("frame-pointer", false)?,
            align,
            probe: node.flag("probe", false)?,
            saves: node.number_property("saves", 0..=32)?.unwrap_or(0),
            shrink_wrap: node.flag("shrink-wrap", false)?,
            unwind_table: node.flag("unwind-table", unwind_tables)?,
            sign_return: node.flag("sign-return", false)?,
            thumb: node.flag("thumb", false)?,
            wrapper: node.flag("wrapper", true)?,
            synchronized: node.flag("synchronized", false)?,
            reuses: (node.property("reuses"))
                .map(|entry| self.look_up(&node, entry, &self.callees, "`fn`"))
                .transpose()?,
            body: self.block(node.block())?,
        };
        node.finish()?;
        Ok(function)
    }

    fn block(&mut self, nodes: &'a [KdlNode]) -> Result<Vec<Statement>, CaseError> {
        let mut statements: Vec<Statement> = Vec::new();
        let mut previous = "";
        for mut node in nodes.iter().map(|node| Node::new(self.source, node)) {
            match (previous, node.keyword(), statements.last_mut().map(|last| &mut last.action)) {
                ("if", "else", Some(Action::If { otherwise, .. })) => {
                    *otherwise = self.block(node.block())?
                }
                ("try", "catch", Some(Action::Try { handler, .. })) => *handler = self.block(node.block())?,
                (_, "catch", _) => return Err(node.error("`catch` must follow a `try`")),
                (_, "else", _) => return Err(node.error("`else` must follow an `if`")),
                (_, _, Some(last)) if last.leaves() => {
                    return Err(node.error("this can never run: every path before it returns or throws"));
                }
                _ => {
                    let action = self.action(&mut node)?;
                    statements.push(Statement {
                        site: self.new_site(),
                        span: node.span(),
                        line: self.source.line(node.span()),
                        action,
                    });
                }
            }
            node.finish()?;
            previous = node.keyword();
        }
        Ok(statements)
    }

    fn action(&mut self, node: &mut Node<'a>) -> Result<Action, CaseError> {
        Ok(match node.keyword() {
            "work" => Action::Work(node.number_argument(1..=100_000)?),
            "inline" => {
                let entry = node.argument("a name")?;
                let (name, outer) = (self.intern(node.name(entry)?), replace(&mut self.is_inlined, true));
                let body = self.block(node.block())?;
                self.is_inlined = outer;
                Action::Inline { name, body }
            }
            "loop" => self.repeat(node)?,
            "if" => {
                let (counter, is_cold, condition) =
                    (self.conditions, node.flag("cold", false)?, condition(node)?);
                self.conditions += 1;
                Action::If {
                    counter,
                    condition,
                    is_cold,
                    then: self.block(node.block())?,
                    otherwise: Vec::new(),
                }
            }
            "hold" => self.hold(node)?,
            "call" => Action::Call {
                way: way(node)?,
                callee: self.callee(node)?,
                args: node.number_property("args", 0..=255)?.unwrap_or(0),
            },
            "tail-call" => {
                Action::TailCall { callee: self.callee(node)?, indirect: node.flag("indirect", false)? }
            }
            "return" => Action::Return,
            "exit" => Action::Exit,
            "unreachable" => Action::Unreachable,
            "alloca" => Action::Alloca(node.number_argument(1..=LARGEST_FRAME)?),
            "safepoint" => Action::Safepoint,
            "sleep" => Action::Sleep(node.number_argument(0..=60_000)?),
            "copy" => Action::Copy(node.number_argument(1..=255)?),
            "fill" => Action::Fill(node.number_argument(16..=255)?),
            "try" => Action::Try { body: self.block(node.block())?, handler: Vec::new() },
            "throw" => Action::Throw { implicit: node.flag("implicit", false)? },
            "deoptimise" => self.require_managed(node, "deoptimise").map(|()| Action::Deoptimise)?,
            "invalidate" => self.require_own_frame(node, "invalidate").map(|()| Action::Invalidate)?,
            "interrupt" => Action::Interrupt,
            "suspend" => self.require_own_frame(node, "suspend").map(|()| Action::Suspend)?,
            "bridge" => self.bridge(node)?,
            "compile" => Action::Compile(self.callee(node)?),
            "free" => Action::Free(self.callee(node)?),
            other => {
                return Err(node.error(format!("`{other}` is not a statement")).suggest(other, STATEMENTS));
            }
        })
    }

    fn require_managed(&self, node: &Node<'a>, what: &str) -> Result<(), CaseError> {
        if self.is_native {
            Err(node.error(format!("a native function cannot use `{what}`")))
        } else {
            Ok(())
        }
    }

    /// An `inline` has a frame of its own only while it is interpreted, so what
    /// acts on the function's frame would be ambiguous in one.
    fn require_own_frame(&self, node: &Node<'a>, what: &str) -> Result<(), CaseError> {
        if self.is_inlined {
            return Err(node.error(format!("an `inline` cannot use `{what}`")));
        }
        self.require_managed(node, what)
    }

    fn repeat(&mut self, node: &mut Node<'a>) -> Result<Action, CaseError> {
        let count = node.number_argument(0..=LARGEST_COUNT)?;
        let osr = match (node.number_property("osr", 1..=LARGEST_COUNT)?, node.choice("tier", &TIERS[..2])?) {
            (None, None) => None,
            (None, Some(_)) => return Err(node.error("a loop's `tier` needs `osr=N`")),
            (Some(rounds), _) if rounds >= count => {
                return Err(node.error("`osr` must be less than the loop's count"));
            }
            (Some(rounds), tier) => {
                self.require_own_frame(node, "osr")?;
                Some(Osr { rounds, tier: tier.unwrap_or(Tier::Optimising) })
            }
        };
        Ok(Action::Loop { count, osr, body: self.block(node.block())? })
    }

    fn bridge(&mut self, node: &mut Node<'a>) -> Result<Action, CaseError> {
        self.require_managed(node, "bridge")?;
        let guard_in = node.property("guard-in").map(|entry| node.name(entry)).transpose()?;
        let guard_in = guard_in.map(|text| self.intern(text));
        let (lazy, body) = (node.flag("lazy", false)?, self.block(node.block())?);
        if let Some(entered) =
            statements(&body).find(|it| matches!(it.action, Action::Loop { osr: Some(_), .. }))
        {
            return Err(self.source.error(entered.span, "a `bridge` cannot use `osr`"));
        }
        Ok(Action::Bridge { lazy, guard_in, body })
    }

    fn hold(&mut self, node: &mut Node<'a>) -> Result<Action, CaseError> {
        let first = node.argument("a value")?;
        let entries = std::iter::once(first).chain(std::iter::from_fn(|| node.next_argument()));
        let values: Vec<_> = entries.map(|entry| self.held(entry)).collect::<Result<_, _>>()?;
        self.held += values.len();
        if self.held > MOST_HELD {
            return Err(node.error(format!("a function may hold at most {MOST_HELD} values at once")));
        }
        let body = self.block(node.block())?;
        self.held -= values.len();
        Ok(Action::Hold { values, body })
    }

    fn held(&self, entry: &KdlEntry) -> Result<Held, CaseError> {
        let held = match entry.value() {
            KdlValue::Integer(number) => i64::try_from(*number).ok().map(Held::Constant),
            KdlValue::String(word) => HELD.iter().find(|(name, _)| name == word).map(|(_, held)| *held),
            _ => None,
        };
        held.ok_or_else(|| {
            let error =
                self.source.error(entry.span(), "expected a kind of value or a signed 64-bit constant");
            error.suggest(entry.value().as_string().unwrap_or_default(), HELD.map(|(name, _)| name))
        })
    }

    fn callee(&self, node: &mut Node<'a>) -> Result<usize, CaseError> {
        let entry = node.argument("a function's name")?;
        self.look_up(node, entry, &self.callees, "`fn`")
    }

    fn look_up<T: Copy>(
        &self,
        node: &Node<'a>,
        entry: &'a KdlEntry,
        table: &HashMap<&str, T>,
        what: &str,
    ) -> Result<T, CaseError> {
        let text = node.name(entry)?;
        table.get(text).copied().ok_or_else(|| {
            let known = self.names.iter().map(String::as_str).filter(|name| table.contains_key(name));
            self.source.error(entry.span(), format!("no {what} is named `{text}`")).suggest(text, known)
        })
    }

    fn expect(&self, mut node: Node<'a>) -> Result<Expect, CaseError> {
        let inside = node.property("in");
        let visit = node.number_property("visit", 1..=LARGEST_COUNT)?.unwrap_or(1);
        let entries: Vec<_> = std::iter::from_fn(|| node.next_argument()).collect();
        node.finish()?;
        let name = |entry| self.look_up(&node, entry, &self.ids, "`fn` or `inline`");
        let inside = name(inside.ok_or_else(|| node.error("`expect` needs `in=NAME`"))?)?;
        if entries.is_empty() {
            return Err(node.error("`expect` needs a stack, newest first"));
        }
        Ok(Expect {
            span: node.span(),
            inside,
            visit,
            stack: entries.into_iter().map(name).collect::<Result<_, _>>()?,
        })
    }
}

fn way(node: &mut Node<'_>) -> Result<Way, CaseError> {
    let mut flag = |key, way| Ok(node.flag(key, false)?.then_some(way));
    let ways = [
        flag("indirect", Way::Indirect)?,
        flag("patchable", Way::Patchable)?,
        flag("continues", Way::Continuing)?,
        node.choice("via", &DISPATCHES)?.map(Way::Via),
    ];
    match ways.into_iter().flatten().collect::<Vec<_>>()[..] {
        [] => Ok(Way::Direct),
        [way] => Ok(way),
        _ => Err(node.error("a call takes only one of `indirect`, `patchable`, `continues` and `via`")),
    }
}

fn condition(node: &mut Node<'_>) -> Result<Condition, CaseError> {
    let mut test =
        |key, make: fn(u32) -> Condition| Ok(node.number_property(key, 1..=LARGEST_COUNT)?.map(make));
    let tests = [
        test("first", Condition::First)?,
        test("after", Condition::After)?,
        test("every", Condition::Every)?,
    ];
    node.block();
    node.finish()?;
    match tests.into_iter().flatten().collect::<Vec<_>>()[..] {
        [condition] => Ok(condition),
        _ => Err(node.error("`if` needs exactly one of `first=N`, `after=N` and `every=N`")),
    }
}
