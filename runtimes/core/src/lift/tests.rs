//! The ARM lifters against capstone, on random instructions, and what the x86_64 lifter
//! adds to its decoder.

extern crate std;

use std::format;
use std::string::String;
use std::vec::Vec;

use capstone::Capstone;
use capstone::arch::{BuildsCapstone, arm, arm64};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{Rng, SeedableRng};

use super::{Flow, Instruction, Op, Place, lift};
use crate::{Address, Arch, Mode, Reg, RegSet, Region};

const START: Address = Address(0x1000_0000);

/// The registers that an instruction writes, as far as its text shows: the first
/// operand of most, the list of a load, and a base that is stepped.
fn written(mnemonic: &str, operands: &str) -> Vec<String> {
    let starts = |prefixes: &str| prefixes.split(' ').any(|prefix| mnemonic.starts_with(prefix));
    let words = |text: &str| {
        text.split([',', ' ', '{', '}', '!', '[', ']'])
            .filter(|word| !word.is_empty())
            .map(String::from)
            .collect::<Vec<_>>()
    };
    let (data, address) =
        operands.split_once('[').filter(|(data, _)| data.ends_with(' ')).unwrap_or((operands, ""));
    let steps = address.ends_with('!') || address.contains("], ");
    let mut found: Vec<_> = words(address).into_iter().take(steps.into()).collect();
    if starts("push pop vpush vpop") {
        found.push("sp".into());
    }
    if starts("ldm stm vldm vstm") {
        found.extend(words(data).into_iter().take(data.contains('!').into()));
        found.extend(words(data).into_iter().skip(1).filter(|_| starts("ldm")));
    } else if starts("pop ldp ldnp ldrd ldxp ldaxp") {
        found.extend(words(data));
    } else if starts("ldadd ldclr ldeor ldset ldsm ldum") || (starts("swp") && !data.starts_with('r')) {
        found.extend(words(data).into_iter().skip(1).filter(|word| word.starts_with(['x', 'w'])));
    } else if starts("strex stx stlx")
        || !starts("pl st push cmp cmn tst teq ccm cb tb bx bl br ret pac aut xpac rmif setf cterm")
    {
        found.extend(words(data).into_iter().take(1));
    }
    found
}

/// The lifter's name for a register as capstone spells it.
fn canonical(name: &str) -> String {
    match name {
        "sb" => "r9".into(),
        "sl" => "r10".into(),
        "fp" => "r11".into(),
        "ip" => "r12".into(),
        "wsp" => "sp".into(),
        _ => name.replacen('w', "x", 1),
    }
}

fn disagreement(arch: Arch, lifted: &Instruction, mnemonic: &str, operands: &str) -> bool {
    let target = match lifted.flow {
        Flow::Branch { target, .. } => Some(target),
        Flow::Jump(target) if operands.starts_with('#') => Some(target),
        _ => lifted.callee,
    };
    let is_lost = |name: &String| {
        RegSet(u32::MAX)
            .iter()
            .any(|reg| arch.register_name(reg) == Some(&canonical(name)) && !lifted.writes(reg))
    };
    // The architecture leaves the rest undefined when they write the pc.
    let may_branch = ["mov", "add", "sub", "pop", "ldm", "ldr", "ldr.w"].contains(&mnemonic);
    let written = written(mnemonic, operands);
    target.is_some_and(|target| !operands.ends_with(&format!("#{}", target.address)))
        || (lifted.flow == Flow::Next
            && written.iter().any(|name| (name == "pc" && may_branch) || is_lost(name)))
}

#[track_caller]
fn check(arch: Arch, thumb: bool, capstone: &Capstone) {
    let (mut random, mut decoded, mut faults) = (Xoshiro256PlusPlus::seed_from_u64(3), 0, Vec::new());
    for _ in 0..60_000 {
        // Half of Thumb's instructions are wide.
        let word = random.next_u32();
        let bytes = (if thumb && word >> 31 == 1 { word | 0xe800 } else { word }).to_le_bytes();
        let instructions = capstone.disasm_count(&bytes, START.0, 1).unwrap();
        let Some(theirs) = instructions.first() else { continue };
        let (mnemonic, operands) = (theirs.mnemonic().unwrap(), theirs.op_str().unwrap());
        // Only privileged code, or none, has these.
        let is_exotic =
            ["rfe", "srs", "ldc", "stc", "fldm", "fstm"].iter().any(|prefix| mnemonic.starts_with(prefix));
        if is_exotic
            || (arch == Arch::Arm
                && operands.contains("[pc")
                && (operands.contains("], ") || operands.ends_with('!')))
        {
            continue;
        }
        let at = Place { address: START, mode: Mode::arm(thumb) };
        let lifted =
            lift(arch, &Region { start: START, bytes: &bytes }, at, &(START..Address(START.0 + 4))).unwrap();
        if lifted.next.address.0 - START.0 != theirs.len() as u64
            || disagreement(arch, &lifted, mnemonic, operands)
        {
            faults.push(format!("{:08x} {mnemonic} {operands}", u32::from_le_bytes(bytes)));
        }
        decoded += 1;
    }
    assert!(
        decoded > 15_000 && faults.is_empty(),
        "{} of {decoded}: {:#?}",
        faults.len(),
        &faults[..faults.len().min(25)]
    );
}

#[test]
fn aarch64_misses_no_write_and_no_branch_target() {
    check(Arch::Aarch64, false, &Capstone::new().arm64().mode(arm64::ArchMode::Arm).build().unwrap());
}

#[test]
fn a32_misses_no_write_and_no_branch_target() {
    check(Arch::Arm, false, &Capstone::new().arm().mode(arm::ArchMode::Arm).build().unwrap());
}

#[test]
fn thumb_misses_no_write_and_no_branch_target() {
    check(Arch::Arm, true, &Capstone::new().arm().mode(arm::ArchMode::Thumb).build().unwrap());
}

#[test]
fn instructions_on_mask_registers_have_their_lengths_and_their_effects() {
    let lifted = |bytes: &[u8]| {
        let (place, code) = (Place { address: START, mode: Mode::default() }, [bytes, &[0x90; 15]].concat());
        let memory = Region { start: START, bytes: &code };
        let lifted = lift(Arch::X86_64, &memory, place, &(START..Address(u64::MAX))).unwrap();
        assert_eq!(
            (lifted.flow, lifted.next.address.0 - START.0),
            (Flow::Next, bytes.len() as u64),
            "{bytes:x?}"
        );
        lifted
    };
    let written = |bytes| {
        RegSet(0xffff).iter().filter(|reg| lifted(bytes).writes(*reg)).map(|reg| reg.0).collect::<Vec<_>>()
    };
    // kmovq k2, rax; kortestd k1, k2; kshiftrq k1, k2, 3; kmovq k1, [rsp + 8]
    let harmless: [&[u8]; 4] = [
        &[0xc4, 0xe1, 0xfb, 0x92, 0xd0],
        &[0xc4, 0xe1, 0xf9, 0x98, 0xca],
        &[0xc4, 0xe3, 0xf9, 0x31, 0xca, 0x03],
        &[0xc4, 0xe1, 0xf8, 0x90, 0x4c, 0x24, 0x08],
    ];
    assert!(harmless.into_iter().all(|bytes| written(bytes).is_empty()));
    // kmovd ebp, k1; kmovd r12d, k1
    assert_eq!([written(&[0xc5, 0xfb, 0x93, 0xe9]), written(&[0xc5, 0x7b, 0x93, 0xe1])], [[6], [12]]);
    // kmovq [rsp + 8], k1
    let stored = Op::Overwrite { base: Reg(7), offset: 8, size: 8 };
    assert!(lifted(&[0xc4, 0xe1, 0xf8, 0x91, 0x4c, 0x24, 0x08]).ops.contains(&stored));
}

#[test]
fn aarch64_code_that_saves_every_vector_keeps_its_stack_pointer_known() {
    let op = |word: u32| {
        let memory = Region { start: START, bytes: &word.to_le_bytes() };
        let place = Place { address: START, mode: Mode::default() };
        lift(Arch::Aarch64, &memory, place, &(START..Address(u64::MAX))).unwrap().ops[0]
    };
    let (x8, sp) = (Reg(8), Reg(31));
    // orr x8, xzr, #-32; movn x8, #31
    assert_eq!([op(0xb27b_ebe8), op(0x9280_03e8)], [Op::Constant { to: x8, value: -32 }; 2]);
    // st1 {v28.1d-v31.1d}, [sp], x8; ld1 {v0.2d-v3.2d}, [sp], #64
    assert_eq!(op(0x0c88_2ffc), Op::Combine { to: sp, left: sp, right: x8, subtract: false });
    assert_eq!(op(0x4cdf_2fe0), Op::Set { to: sp, from: sp, offset: 64 });
}

#[test]
fn a_jump_into_an_unrolled_loop_is_followed() {
    // adr x9, .+20; sub x9, x9, x8, lsl #1
    let flow_of = |branch: u32| {
        let bytes = [0x1000_00a9, 0xcb08_0529, branch].map(u32::to_le_bytes);
        let memory = Region { start: Address(0x1000), bytes: bytes.as_flattened() };
        let at = Place { address: Address(0x1008), mode: crate::Pc::interrupted(memory.start).mode };
        lift(Arch::Aarch64, &memory, at, &(memory.start..Address(0x100c))).unwrap().flow
    };
    let (br_x9, br_x8) = (0xd61f_0120, 0xd61f_0100);
    assert!(matches!(flow_of(br_x9), Flow::Jump(Place { address: Address(0x1014), .. })));
    assert!(matches!(flow_of(br_x8), Flow::JumpIndirect(_)));
}
