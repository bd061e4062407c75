//! Replaces a compiled frame with interpreter frames (`sharedRuntime_*.cpp`,
//! `runtime/deoptimization.cpp`, `runtime/vframeArray.cpp`).
//!
//! The VM describes the new frames in an UnrollBlock. The blob pops its own frame
//! and the compiled one, pushes a skeleton for each new frame, builds its own
//! again, and has the VM fill the skeletons in.

use framecheck_recording::Arch;

use super::bytecode::Place;
use super::interpreter::STACK_SLACK;
use super::jvm::Jvm;
use super::machine::{Slot, Version};
use super::memory::Word;
use super::routine::Routine;
use super::vm::{Table, Vm};
use crate::Role;
use crate::emit::{Masm, Op, Operand, Reg, Test};

/// The words of an UnrollBlock. The last two are ours.
#[derive(Clone, Copy)]
enum Unroll {
    SizeOfDeoptimizedFrame,
    CallerAdjustment,
    NumberOfFrames,
    FrameSizes,
    FramePcs,
    InitialInfo,
    /// For each frame, the newest first: the values of [`FILLED`].
    Elements,
    /// Where the compiled frame has the counters of its loops.
    Counters,
}

/// What the VM writes into a skeleton. The return address is its callee's, and
/// pointers into the frame are given in words from the frame pointer.
const FILLED: [Slot; 8] = [
    Slot::ReturnAddress,
    Slot::Method,
    Slot::Bcp,
    Slot::Cache,
    Slot::Locals,
    Slot::LastSp,
    Slot::InitialSp,
    Slot::ExtendedSp,
];

impl Jvm<'_> {
    fn unroll(&self, field: Unroll) -> i32 {
        field as i32 * self.m.word
    }

    /// Describes the interpreter frames for `places`, the oldest first. The newest
    /// goes on at `entry`. The compiled frame has `size` bytes, and its counters
    /// start at `counters`.
    pub fn unroll_block(&mut self, places: &[Place], entry: Routine, size: i32, counters: i32) -> Word {
        let (m, methods) = (self.m, &self.class.methods);
        let expression_stack = if m.esp == m.sp { 0 } else { m.aligned(self.class.max_stack + STACK_SLACK) };
        let locals =
            |index: usize| places.get(index).map_or(0, |(method, _)| m.aligned(methods[*method].locals));
        let bottom = m.index(Slot::InitialSp);
        // A skeleton includes the locals of its callee.
        let sizes =
            (1..=places.len()).map(|next| ((2 - bottom) * m.word + expression_stack + locals(next)).into());
        let sizes: Vec<Word> = sizes.collect();
        let mut elements = Vec::new();
        for (index, &(method, bci)) in places.iter().rev().enumerate() {
            let pc = if index == 0 { self.demand(entry) } else { self.mention(Routine::ReturnEntry) };
            elements.extend([
                Word::Code(pc),
                Word::Number(self.addresses.methods[method].method),
                self.bcp((method, bci)),
                Word::Number(self.addresses.cache),
                (1 + methods[method].locals.cast_signed()).into(),
                // A caller has the receiver of an `inline` on its expression stack.
                (bottom - i32::from(index > 0)).into(),
                bottom.into(),
                (bottom - expression_stack / m.word).into(),
            ]);
        }
        let pcs = vec![Word::Code(self.mention(Routine::DeoptEntry(0))); places.len() + 1];
        let [sizes, pcs, elements] =
            [sizes, pcs, elements].map(|words| Word::Number(self.memory.add_words(&words)));
        let count = Word::Number(places.len() as u64);
        let block = [size.into(), locals(0).into(), count, sizes, pcs, 0.into(), elements, counters.into()];
        Word::Number(self.memory.add_words(&block))
    }

    /// Keeps a return address in its own frame, and puts the deopt handler in its
    /// place. Does nothing unless it leads to compiled code.
    pub fn deoptimise_frame(&mut self) {
        let (m, [_, first, second, value]) = (self.m, self.m.arguments);
        let ([slot, sp, pc, _], row, end) = (m.preserved, m.free[0], self.program.new_label());
        self.mov(slot, first);
        self.mov(sp, second);
        self.load(pc, slot, 0);
        self.mov(first, pc);
        self.look_up(Table::Invalidations);
        self.branch(row, Test::Equal, Operand::Number(0), end);
        self.load(value, row, m.word);
        self.add_register(sp, value);
        self.store(pc, sp, 0);
        self.load(value, row, 0);
        self.store(value, slot, 0);
        self.bind(end);
    }

    /// Returns the UnrollBlock of the blob's caller, and notes that frame's own
    /// caller in the thread's vframeArray.
    pub fn fetch_unroll_info(&mut self, is_trap: bool) {
        let (m, [first, second, value, _]) = (self.m, self.m.arguments);
        let ([sp, table, ..], block) = (m.preserved, m.free[0]);
        self.mov(table, second);
        self.load_from_thread(sp, self.anchor("_last_Java_sp"));
        self.add(sp, sp, if is_trap { 2 * m.word } else { self.saved_registers_size() });
        self.load(second, sp, -m.word);
        if !is_trap {
            self.look_up(Table::OriginalPcs);
            self.add_register(block, sp);
            self.load(second, block, 0);
        }
        self.mov(first, table);
        self.call(Routine::Vm(Vm::Lookup));

        self.load(second, block, self.unroll(Unroll::Counters));
        self.add_register(second, sp);
        self.constant(value, self.addresses.counters);
        self.copy_counters((second, 0, m.word), (value, 0, m.word));

        // `frame` has `_sp` and `_pc` first, and `_fp` and `_unextended_sp` last.
        let (caller, size) = (self.field("vframeArray::_caller"), self.memory.structs.size("frame") as i32);
        let (array, address) = (table, self.memory.instance("vframeArray", 0));
        self.constant(array, address);
        self.load(value, block, self.unroll(Unroll::SizeOfDeoptimizedFrame));
        self.add_register(sp, value);
        self.store(sp, array, caller);
        self.store(sp, array, caller + size - m.word);
        self.load(value, sp, -m.word);
        self.store(value, array, caller + m.word);
        self.load(second, block, self.unroll(Unroll::FramePcs));
        self.store(value, second, 0);
        self.load(value, sp, -2 * m.word);
        self.store(value, array, caller + size - 2 * m.word);
        self.store(value, block, self.unroll(Unroll::InitialInfo));
        self.constant(value, self.addresses.thread);
        self.store_field(array, value, "JavaThread::_vframe_array_head");
    }

    pub fn unpack_frames(&mut self) {
        let (m, [value, block, counters, _]) = (self.m, self.m.arguments);
        let [fp, element, left, _] = m.preserved;
        self.load(element, block, self.unroll(Unroll::Elements));
        self.load(left, block, self.unroll(Unroll::NumberOfFrames));
        self.load_from_thread(fp, self.anchor("_last_Java_fp"));
        self.constant(counters, self.addresses.counters);
        self.count_down(left, |jvm| {
            for (slot, index) in FILLED.into_iter().zip(0..) {
                if slot == Slot::ExtendedSp && (m.arch, m.version) != (Arch::Aarch64, Version::Jdk25) {
                    continue;
                }
                jvm.load(value, element, index * m.word);
                if matches!(slot, Slot::Locals | Slot::LastSp | Slot::InitialSp) && !m.is_relative(slot) {
                    jvm.words_above(value, fp, value);
                }
                jvm.store(value, fp, m.offset(slot));
                if slot == Slot::ReturnAddress {
                    jvm.load(fp, fp, 0);
                } else if slot == Slot::Locals {
                    if m.is_relative(slot) {
                        jvm.words_above(value, fp, value);
                    }
                    jvm.copy_counters((counters, 0, m.word), (value, -m.word, -m.word));
                }
            }
            jvm.add(element, element, FILLED.len() as i32 * m.word);
        });
        self.assign_in_thread(self.field("JavaThread::_vframe_array_head"), 0);
    }

    /// Where a deopt handler jumps, with its own address as the return address.
    pub fn deoptimise(&mut self) {
        self.save_live_registers(true);
        self.choose_unroll_blocks(Table::UnrollBlocks);
        self.jump(Routine::Unpack);
    }

    /// Where an exception goes that is thrown to a deopt handler.
    pub fn deoptimise_throwing(&mut self) {
        let m = self.m;
        self.store_field(m.exception_pc, m.thread, "JavaThread::_exception_pc");
        self.store_field(m.exception, m.thread, "JavaThread::_exception_oop");
        self.demand(Routine::DeoptimiseThrown);
    }

    /// It builds the blob's frame first, and gives that its return address later.
    pub fn deoptimise_thrown(&mut self) {
        let m = self.m;
        match (m.arch, m.link) {
            (Arch::Arm, Some(link)) => self.load_field(link, m.thread, "JavaThread::_exception_pc"),
            (_, None) => self.push_zero(),
            _ => {}
        }
        self.save_live_registers(false);
        if m.arch != Arch::Arm {
            self.load_field(m.exception_pc, m.thread, "JavaThread::_exception_pc");
            self.store(m.exception_pc, m.fp, m.offset(Slot::ReturnAddress));
        }
        self.clear(m.thread, self.field("JavaThread::_exception_pc"));
        self.choose_unroll_blocks(Table::ThrowingUnrollBlocks);
        self.demand(Routine::Unpack);
    }

    /// This stands for the real blob's `exec_mode`.
    fn choose_unroll_blocks(&mut self, table: Table) {
        let pointer = self.table(table);
        self.constant(self.m.arguments[1], pointer);
    }

    pub fn unpack(&mut self) {
        self.mention(Routine::Deoptimise);
        self.mention(Routine::UnusedDeoptEntry);
        self.frame_size = self.saved_registers_size();
        self.replace_frame(Vm::FetchUnrollInfo);
    }

    pub fn uncommon_trap_blob(&mut self) {
        self.frame_size = 2 * self.m.word;
        self.push_simple_frame();
        self.choose_unroll_blocks(Table::UnrollBlocks);
        self.replace_frame(Vm::UncommonTrap);
    }

    fn replace_frame(&mut self, fetch: Vm) {
        let (m, block, size) = (self.m, self.m.preserved[1], self.frame_size);
        self.with_anchor(m.sp, m.arch == Arch::Arm, |jvm| {
            let call = jvm.far_call(Routine::Vm(fetch));
            jvm.program.origin.role = Role::Deoptimises;
            jvm.emit_call(call);
            jvm.program.origin.role = Role::Body;
        });
        self.mov(block, m.free[0]);
        self.pop_compiled_frame(block, size);
        self.push_skeletons(block);
        self.enter();
        self.move_sp(2 * m.word - size);
        self.mov(m.arguments[1], block);
        self.with_anchor(m.sp, true, |jvm| {
            if m.arch == Arch::X86_64 {
                jvm.align_sp(m.sp);
            }
            jvm.call_runtime(Vm::UnpackFrames);
            jvm.program.origin.role = Role::Unpacked;
            jvm.emit(Op::Work(0));
            jvm.program.origin.role = Role::Body;
        });
        self.leave_and_return();
    }

    /// Pops the blob's own frame of `size` bytes, then its caller's.
    fn pop_compiled_frame(&mut self, block: Reg, size: i32) {
        let (m, bytes) = (self.m, self.m.free[1]);
        // x86_64 keeps a return address on top until the end.
        let kept = if m.link.is_none() { m.word } else { 0 };
        self.move_sp(size - kept);
        self.load(bytes, block, self.unroll(Unroll::SizeOfDeoptimizedFrame));
        if m.arch == Arch::Aarch64 {
            self.add(bytes, bytes, -2 * m.word);
            self.add_register(m.sp, bytes);
            return self.pop(&self.frame_record());
        }
        self.add_register(m.sp, bytes);
        self.load(m.fp, block, self.unroll(Unroll::InitialInfo));
        self.move_sp(kept);
    }

    /// Leaves the last skeleton's pc as the return address.
    fn push_skeletons(&mut self, block: Reg) {
        let (m, [bytes, pcs, left]) = (self.m, self.m.free);
        let (sizes, sender_sp) = (m.preserved[0], m.preserved[2]);
        self.load(pcs, block, self.unroll(Unroll::FramePcs));
        self.load(sizes, block, self.unroll(Unroll::FrameSizes));
        self.load(left, block, self.unroll(Unroll::NumberOfFrames));
        self.mov(sender_sp, m.sp);
        self.load(bytes, block, self.unroll(Unroll::CallerAdjustment));
        self.subtract(m.sp, bytes);
        self.count_down(left, |jvm| {
            jvm.load(bytes, sizes, 0);
            jvm.add(bytes, bytes, -2 * m.word);
            jvm.load_return_address(pcs, 0);
            jvm.enter();
            jvm.subtract(m.sp, bytes);
            jvm.clear_last_sp();
            jvm.save(sender_sp, Slot::SenderSp);
            jvm.mov(sender_sp, m.sp);
            jvm.add(sizes, sizes, m.word);
            jvm.add(pcs, pcs, m.word);
        });
        self.load_return_address(pcs, 0);
    }
}
