//! The walker on x86_64 code that no dialect emits, and on code that changes.

use std::cell::Cell;

use dynasmrt::x64::X64Relocation;
use dynasmrt::{DynasmApi, DynasmLabelApi, VecAssembler, dynasm};
use framecheck_core::{
    Address, Arch, Base, Cache, Code, Context, Error, Layout, Memory, Pc, Reg, Region, Rule, Runtime, Source,
    Walk,
};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{Rng, RngExt, SeedableRng};

const CODE: u64 = 0x1000;
const STACK: u64 = 0x8000;
const RSP: Reg = Reg(7);

macro_rules! code {
    ($($instructions:tt)*) => {{
        let mut ops = VecAssembler::<X64Relocation>::new(CODE as usize);
        dynasm!(ops; .arch x64; $($instructions)*);
        ops.finalize().unwrap()
    }};
}

/// One function, entered at its start.
struct OneFunction {
    length: usize,
    cookie: u64,
    patchable: bool,
    published: Option<Rule>,
    landmarks_asked: Cell<u32>,
}

impl OneFunction {
    fn new(code: &[u8]) -> Self {
        Self {
            length: code.len(),
            cookie: 0,
            patchable: true,
            published: None,
            landmarks_asked: Cell::new(0),
        }
    }

    /// The rule at `pc`, as text.
    fn rule(&self, code: &[u8], cache: &mut Cache, pc: Pc) -> String {
        let (memory, runtimes) = (Region { start: Address(CODE), bytes: code }, [self as &dyn Runtime]);
        let mut walk = Walk::new(
            Arch::X86_64,
            &runtimes,
            &memory,
            cache,
            Context { pc, registers: [STACK; 16].into_iter().collect() },
        );
        match walk.next_frame().unwrap().unwrap().rule() {
            Ok((rule, found, abi)) => format!("{} ({found})", rule.display(abi)),
            Err(error) => error.to_string(),
        }
    }
}

impl Runtime for OneFunction {
    fn code_at(&self, _: &dyn Memory, pc: Pc) -> Result<Option<Code>, Error> {
        let extent = Address(CODE)..Address(CODE + self.length as u64);
        let code = Code {
            extent,
            entries: [Some(at(0)), None, None],
            likely_entry: None,
            abi: Arch::X86_64.abi(),
            cookie: self.cookie,
            patchable: self.patchable,
        };
        Ok(code.extent.contains(&pc.inside()).then_some(code))
    }

    fn landmark(&self, _: &dyn Memory, _: Pc) -> Result<Option<Rule>, Error> {
        self.landmarks_asked.set(self.landmarks_asked.get() + 1);
        Ok(self.published.clone())
    }

    /// Says that every frame is its own caller.
    fn resume(&self, _: &dyn Memory, frame: &Context) -> Result<Option<Context>, Error> {
        Ok(Some(*frame))
    }
}

fn at(offset: u64) -> Pc {
    Pc::interrupted(Address(CODE + offset))
}

fn returning_to(offset: u64) -> Pc {
    Pc::returned(Address(CODE + offset))
}

fn rule(code: &[u8], pc: Pc) -> String {
    OneFunction::new(code).rule(code, &mut Cache::new(), pc)
}

fn fixed_frame(size: i32) -> Option<Rule> {
    Some(Rule::Layout(Layout::new(
        Arch::X86_64.abi(),
        Source::Value(Base::Register(RSP), size),
        Source::Memory(Base::CallerSp, -8),
    )))
}

#[test]
fn a_call_at_the_very_end_belongs_to_its_function() {
    assert_eq!(
        rule(&code!(push rbx; call rax), returning_to(3)),
        "cfa=rsp+16 ra=[cfa-8] rbx=[cfa-16] (from entry)"
    );
}

#[test]
fn a_call_that_never_returns_does_not_spoil_the_block_after_it() {
    let code = code!(test edi, edi; jz BYTE >out; push rax; call rax; nop; out:; jmp rcx);
    assert_eq!(rule(&code, at(8)), "cfa=rsp+8 ra=[cfa-8] (from entry)");
    assert_eq!(rule(&code, returning_to(7)), "cfa=rsp+16 ra=[cfa-8] (from entry)");
}

#[test]
fn a_return_address_is_followed_into_a_register_and_back() {
    let code = code!(pop r10; add rsp, BYTE 16; push r10; ret);
    assert_eq!(rule(&code, at(2)), "cfa=rsp+16 ra=r10 (run ahead)");
}

#[test]
fn a_register_that_is_about_to_be_saved_is_not_read_from_its_slot() {
    let code = code!(push rbp; mov rbp, rsp; push rbx; sub rsp, rdi; mov rbx, [rbp - 8]; leave; ret);
    assert_eq!(rule(&code, at(4)), "cfa=rbp+16 ra=[cfa-8] rbp=[cfa-16] (run ahead)");
    assert_eq!(rule(&code, at(5)), "cfa=rbp+16 ra=[cfa-8] rbx=[cfa-24] rbp=[cfa-16] (run ahead)");
}

#[test]
fn a_stack_pointer_that_was_saved_in_the_frame_is_loaded() {
    // GCC's realignment through a dynamic argument pointer.
    let code = code!(lea r10, [rsp + 8]; and rsp, BYTE -32; push QWORD [r10 - 8]; push rbp; mov rbp, rsp; push r10; nop; mov r10, [rbp - 8]; leave; lea rsp, [r10 - 8]; ret);
    assert_eq!(rule(&code, at(17)), "cfa=r10 ra=[cfa-8] rbp=[rbp] (from entry)");
    assert_eq!(rule(&code, at(19)), "cfa=[rbp-8] ra=[cfa-8] rbp=[rbp] (run ahead)");
}

#[test]
fn a_loop_that_pushes_gives_no_rule_rather_than_a_false_one() {
    let code = code!(again:; push rax; dec ecx; jnz <again; add rsp, BYTE 24; ret);
    assert!(rule(&code, at(1)).starts_with("no return, call site or entry"));
}

#[test]
fn an_arm_of_a_switch_may_have_moved_the_stack_pointer() {
    let code = code!(push rbp; mov rbp, rsp; push rbx; again:; jmp rax; sub rsp, rdi; jmp <again);
    assert_eq!(rule(&code, at(5)), "cfa=rbp+16 ra=[cfa-8] rbx=[cfa-24] rbp=[cfa-16] (from entry)");
    let runtime = OneFunction { published: Some(Rule::Expression), ..OneFunction::new(&code) };
    assert_eq!(runtime.rule(&code, &mut Cache::new(), at(5)), "expression (published)");
}

#[test]
fn code_that_no_entry_reaches_gets_a_rule_marked_as_a_guess() {
    let code = code!(push rbx; jmp rdi; call rax; pop rbx; ret);
    assert_eq!(rule(&code, returning_to(5)), "cfa=rsp+16 ra=[cfa-8] rbx=[cfa-16] (guessed)");
}

#[test]
fn the_code_beats_a_table_that_ignores_the_epilogue() {
    let code = code!(sub rsp, BYTE 24; call rax; add rsp, BYTE 24; ret);
    let runtime = OneFunction { published: fixed_frame(32), ..OneFunction::new(&code) };
    let rule = |pc| runtime.rule(&code, &mut Cache::new(), pc);
    assert_eq!(rule(returning_to(6)), "cfa=rsp+32 ra=[cfa-8] (published)");
    assert_eq!(rule(at(0)), "cfa=rsp+8 ra=[cfa-8] (run ahead)");
    assert_eq!(rule(at(10)), "cfa=rsp+8 ra=[cfa-8] (run ahead)");
}

#[test]
fn a_call_site_may_keep_its_return_address_in_a_free_register() {
    let code = code!(pop r10; call rax; jmp r10);
    let held = |reg| Source::Value(Base::Register(reg), 0);
    let published = Some(Rule::Layout(Layout::new(Arch::X86_64.abi(), held(RSP), held(Reg(10)))));
    let runtime = OneFunction { published, ..OneFunction::new(&code) };
    assert_eq!(runtime.rule(&code, &mut Cache::new(), at(0)), "cfa=rsp+8 ra=[cfa-8] (run ahead)");
}

#[test]
fn a_patch_away_from_the_pc_is_noticed_by_default() {
    let [before, after] = [16, 48].map(|size| code!(nop; nop; add rsp, BYTE size; ret));
    let (runtime, mut cache) = (OneFunction::new(&before), Cache::new());
    assert_eq!(runtime.rule(&before, &mut cache, at(1)), "cfa=rsp+24 ra=[cfa-8] (run ahead)");
    assert_eq!(runtime.rule(&before, &mut cache, at(1)), "cfa=rsp+24 ra=[cfa-8] (run ahead)");
    assert_eq!(runtime.landmarks_asked.get(), 1, "the second lookup was a hit");
    assert_eq!(runtime.rule(&after, &mut cache, at(1)), "cfa=rsp+56 ra=[cfa-8] (run ahead)");
}

#[test]
fn replaced_code_is_noticed_by_its_cookie() {
    let (code, mut cache) = (code!(call rax), Cache::new());
    for (cookie, size, expected) in [(1, 16, 16), (1, 32, 16), (2, 32, 32)] {
        let runtime =
            OneFunction { cookie, patchable: false, published: fixed_frame(size), ..OneFunction::new(&code) };
        assert_eq!(
            runtime.rule(&code, &mut cache, returning_to(2)),
            format!("cfa=rsp+{expected} ra=[cfa-8] (published)")
        );
    }
}

#[test]
fn an_unchecked_cache_keeps_a_rule_until_it_is_cleared() {
    let [before, after] = [16, 48].map(|size| code!(add rsp, BYTE size; ret));
    let (runtime, mut cache) = (OneFunction::new(&before), Cache::unchecked());
    let first = runtime.rule(&before, &mut cache, at(0));
    assert_eq!(runtime.rule(&after, &mut cache, at(0)), first);
    cache.clear();
    assert_eq!(runtime.rule(&after, &mut cache, at(0)), "cfa=rsp+56 ra=[cfa-8] (run ahead)");
}

#[test]
fn unreadable_code_gives_an_error_that_is_not_cached() {
    let code = code!(nop; pop rbx; ret);
    let (runtime, mut cache) = (OneFunction::new(&code), Cache::new());
    assert_eq!(runtime.rule(&[], &mut cache, at(1)), "no readable memory at 0x1001");
    assert_eq!(runtime.rule(&code, &mut cache, at(1)), "cfa=rsp+16 ra=[cfa-8] rbx=[cfa-16] (run ahead)");
}

/// The number of frames, and how the walk ended.
fn walk(
    runtime: &OneFunction,
    memory: &dyn Memory,
    cache: &mut Cache,
    top: Context,
) -> (usize, Result<(), Error>) {
    let runtimes = [runtime as &dyn Runtime];
    let mut walk = Walk::new(Arch::X86_64, &runtimes, memory, cache, top);
    for frames in 0.. {
        match walk.next_frame() {
            Ok(Some(_)) => {}
            end => return (frames, end.map(drop)),
        }
    }
    unreachable!()
}

#[test]
fn a_cycle_of_frames_ends() {
    let runtime = OneFunction { published: Some(Rule::Resume), ..OneFunction::new(&[0]) };
    let top = Context { pc: at(0), registers: [STACK; 16].into_iter().collect() };
    let (frames, end) = walk(&runtime, &Region { start: Address(0), bytes: &[] }, &mut Cache::new(), top);
    assert_eq!((frames, end), (257, Err(Error::NoProgress(Address(STACK)))));
}

#[test]
fn random_code_on_a_random_stack_ends_in_an_error() {
    let (mut random, mut cache, mut walked_on) = (Xoshiro256PlusPlus::seed_from_u64(1), Cache::new(), 0);
    for _ in 0..20_000 {
        let mut code = [0; 64];
        random.fill_bytes(&mut code);
        let mut word = || {
            [CODE + random.random_range(0..64), STACK + 8 * random.random_range(0..32), random.next_u64()]
                [random.random_range(0..3_usize)]
        };
        let stack: Vec<u8> = (0..32).flat_map(|_| word().to_le_bytes()).collect();
        let mut top = Context { pc: at(word() % 64), registers: (0..16).map(|_| word()).collect() };
        top.registers.set(RSP, STACK);
        let memory =
            [Region { start: Address(CODE), bytes: &code }, Region { start: Address(STACK), bytes: &stack }];
        let (frames, end) = walk(&OneFunction::new(&code), &memory, &mut cache, top);
        assert!(end.is_err(), "nothing here is outermost");
        walked_on += usize::from(frames > 1);
    }
    assert!(walked_on > 1000, "{walked_on}");
}
