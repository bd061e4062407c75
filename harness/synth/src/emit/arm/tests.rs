//! The encoder against capstone.

use capstone::Capstone;
use capstone::arch::BuildsCapstone;
use capstone::arch::arm::ArchMode;
use framecheck_recording::Arch;

use crate::emit::{Op, Operand, Program, Test, Width, assemble};

const BASE: u64 = 0x1000;

/// The instructions of a function whose body `build` adds.
fn disassemble(thumb: bool, build: impl FnOnce(&mut Program)) -> Vec<String> {
    let mut program = Program::new();
    program.emit(Op::Begin { thumb });
    build(&mut program);
    let code = assemble(Arch::Arm, &program, BASE).unwrap();
    let capstone =
        Capstone::new().arm().mode(if thumb { ArchMode::Thumb } else { ArchMode::Arm }).build().unwrap();
    let each = code.notes.iter().filter(|note| !note.role.is_dead()).map(|note| {
        let bytes = &code.bytes[(note.address - BASE) as usize..][..note.length as usize];
        let decoded = capstone.disasm_all(bytes, note.address).unwrap();
        let [instruction] = &decoded[..] else { panic!("{bytes:02x?} is not one instruction") };
        format!(
            "{} {}",
            instruction.mnemonic().unwrap().replace(".w", ""),
            instruction.op_str().unwrap().replace("-0x4]", "-4]")
        )
        .trim()
        .to_owned()
    });
    each.collect()
}

#[test]
fn each_operation_reads_back_in_both_instruction_sets() {
    let list = |registers: &[u8]| registers.to_vec();
    let expected = [
        (Op::Constant { to: 9, value: 0x1234_abcd }, "movw sb, #0xabcd; movt sb, #0x1234"),
        (Op::Add { to: 4, from: 11, amount: 0 }, "mov r4, fp"),
        (
            Op::Add { to: 0, from: 11, amount: -0x12_3458 },
            "sub r0, fp, #0x120000; sub r0, r0, #0x3440; sub r0, r0, #0x18",
        ),
        (Op::Subtract { to: 1, right: 0 }, "sub r1, r1, r0"),
        (Op::AlignDown { reg: 13, alignment: 128 }, "mov ip, sp; bfc ip, #0, #7; mov sp, ip"),
        (Op::Load { to: 8, base: 11, offset: -20 }, "ldr r8, [fp, #-0x14]"),
        (Op::Store { from: 0, base: 13, offset: 4092 }, "str r0, [sp, #0xffc]"),
        (Op::Store { from: 0, base: 13, offset: 4096 }, "add ip, sp, #0x1000; str r0, [ip]"),
        (Op::Push { registers: list(&[4, 6, 14]), bytes: 12, offset: 0 }, "push {r4, r6, lr}"),
        (Op::Pop { registers: list(&[4, 11, 15]), bytes: 12, offset: 0 }, "pop {r4, fp, pc}"),
        (Op::Push { registers: list(&[11]), bytes: 4, offset: 0 }, "str fp, [sp, #-4]!"),
        (Op::Compare(13, Operand::Register(2)), "cmp sp, r2"),
        (Op::Compare(0, Operand::Number(255)), "cmp r0, #0xff"),
        (Op::Compare(5, Operand::Number(256)), "movw ip, #0x100; cmp r5, ip"),
        (Op::CallTo(3), "blx r3"),
        (Op::Return, "bx lr"),
    ];
    for ((op, text), thumb) in expected.iter().flat_map(|pair| [(pair, false), (pair, true)]) {
        assert_eq!(
            disassemble(thumb, |program| program.emit(op.clone())).join("; "),
            *text,
            "thumb: {thumb}"
        );
    }
}

#[test]
fn the_operations_of_stubs_read_back_in_a32() {
    let part = |width| Op::LoadPart { to: 2, base: 7, offset: 0x21, width };
    let expected = [
        (Op::Index { to: 13, base: 8, index: 3, shift: 2, down: false }, "add sp, r8, r3, lsl #2"),
        (Op::Index { to: 1, base: 13, index: 12, shift: 0, down: true }, "sub r1, sp, ip"),
        (Op::ShiftRight(5, 2), "asr r5, r5, #2"),
        (Op::Mask { to: 13, from: 12, alignment: 8 }, "bic sp, ip, #7"),
        (part(Width::Byte), "ldrb r2, [r7, #0x21]"),
        (part(Width::SignedByte), "ldrsb r2, [r7, #0x21]"),
        (part(Width::Half), "ldrh r2, [r7, #0x21]"),
        (Op::Select { test: Test::Above, to: 1, from: 2 }, "movhi r1, r2"),
        (Op::JumpVia(9, 40), "ldr pc, [sb, #0x28]"),
        (Op::JumpByTable(6, 3), "ldr pc, [r6, r3, lsl #2]"),
    ];
    for (op, text) in expected {
        assert_eq!(disassemble(false, |program| program.emit(op)), [text]);
    }
}

#[test]
fn conditions_go_in_the_instruction_or_in_an_it_block() {
    let ops = vec![Op::Add { to: 13, from: 13, amount: 8 }, Op::Return];
    let run = |thumb, test| {
        disassemble(thumb, |program| program.emit(Op::Conditionally(test, ops.clone()))).join("; ")
    };
    assert_eq!(run(false, Test::AtMost), "addls sp, sp, #8; bxls lr");
    assert_eq!(run(true, Test::AtMost), "itt ls; add sp, #8; bx lr");
    assert_eq!(run(true, Test::Above), "itt hi; add sp, #8; bx lr");
}

#[test]
fn branches_reach_their_labels_near_and_far_in_both_directions() {
    for (thumb, distance) in
        [false, true].into_iter().flat_map(|thumb| [0, 3, 3001, 200_001].map(|distance| (thumb, distance)))
    {
        let lines = disassemble(thumb, |program| {
            let (back, ahead, other_set) = (program.here(), program.new_label(), program.new_entry(!thumb));
            program.emit(Op::Branch(Test::NotEqual, ahead));
            (0..distance).for_each(|_| program.emit(Op::Nop));
            for op in [
                Op::Label(ahead),
                Op::Branch(Test::Above, back),
                Op::Jump(back),
                Op::Call(other_set),
                Op::Begin { thumb: !thumb },
                Op::Label(other_set),
            ] {
                program.emit(op);
            }
        });
        let ahead = BASE + 4 + distance * if thumb { 2 } else { 4 };
        let expected = [
            format!("bne #{ahead:#x}"),
            "bhi #0x1000".into(),
            "b #0x1000".into(),
            format!("blx #{:#x}", (ahead + 12).next_multiple_of(4)),
        ];
        assert!(lines.iter().filter(|line| *line != "nop").eq(&expected), "{:?}", lines.last_chunk::<3>());
    }
}
