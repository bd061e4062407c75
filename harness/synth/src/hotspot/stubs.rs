//! Adapters, dispatch stubs and the small stubs of the runtime
//! (`sharedRuntime_*.cpp`, `vtableStubs_*.cpp`, `stubGenerator_*.cpp`).

use framecheck_recording::Arch;

use super::jvm::Jvm;
use super::machine::{Machine, Version};
use super::metadata::klass;
use super::nmethod::Nmethod;
use super::routine::{Adapter, Part, Routine};
use super::vm::{Table, Vm};
use crate::case::Tier;
use crate::emit::{Masm, Op, Operand, Reg, Test};

/// Words in the frame of a blob that saves every register.
const SAVED_REGISTERS: u32 = 64;
/// `push -1`.
const PUSH_COOKIE: [u8; 2] = [0x6a, 0xff];

impl Jvm<'_> {
    /// From the interpreter to compiled code. It lowers the stack pointer for
    /// good: the caller restores its own from its frame.
    pub fn i2c(&mut self, parameters: u32) {
        let (m, [return_address, value, _]) = (self.m, self.m.free);
        let room = m.aligned(parameters - 1);
        let (from, pushed) = match m.arch {
            Arch::X86_64 => {
                if m.version == Version::Jdk25 {
                    self.mov(m.scratch[1], m.sp);
                    self.pop(&[return_address]);
                } else {
                    self.load(return_address, m.sp, 0);
                    self.mov(m.scratch[1], m.sp);
                }
                self.move_sp(-room);
                self.align_sp(m.sp);
                self.push(&[return_address]);
                (m.scratch[1], m.word)
            }
            Arch::Aarch64 => {
                if room > 0 {
                    self.add(m.scratch[0], m.sp, -room);
                    self.align_sp(m.scratch[0]);
                }
                (m.esp, 0)
            }
            Arch::Arm => {
                self.store(m.method, m.thread, Machine::CALLEE_TARGET);
                self.mov(m.method, m.sp);
                self.move_sp(-room);
                self.align_sp(m.sp);
                (m.method, 0)
            }
        };
        let last = (parameters - 1).cast_signed();
        for index in 0..last {
            self.load(value, from, pushed + (last - 1 - index) * m.word);
            self.store(value, m.sp, pushed + index * m.word);
        }
        self.load(m.receiver, from, pushed + last * m.word);
        if from == m.method {
            self.load(m.method, m.thread, Machine::CALLEE_TARGET);
        } else {
            self.store(m.method, m.thread, Machine::CALLEE_TARGET);
        }
        self.jump_to_compiled_entry();
    }

    /// From compiled code to the interpreter, which wants every argument on the stack.
    pub fn c2i(&mut self, parameters: u32) {
        let (m, [return_address, value, _]) = (self.m, self.m.free);
        self.mention(Routine::Adapter(parameters, Adapter::I2c));
        // How far the arguments are above the stack pointer, and the caller's above that.
        let (pushed, room) = match (m.arch, m.version) {
            (Arch::X86_64, Version::Jdk25) => {
                self.add(m.sender_sp, m.sp, m.word);
                self.pop(&[return_address]);
                self.move_sp(-m.aligned(parameters));
                self.push(&[return_address]);
                (m.word, m.aligned(parameters) + m.word)
            }
            (Arch::X86_64, _) => {
                self.pop(&[return_address]);
                self.mov(m.sender_sp, m.sp);
                self.move_sp(-m.aligned(parameters + 1));
                self.store(return_address, m.sp, 0);
                (m.word, m.aligned(parameters + 1))
            }
            (arch, _) => {
                let room =
                    if arch == Arch::Arm { parameters.cast_signed() * m.word } else { m.aligned(parameters) };
                self.mov(m.sender_sp, m.sp);
                self.move_sp(-room);
                (0, room)
            }
        };
        let last = (parameters - 1).cast_signed();
        self.store(m.receiver, m.sp, pushed + last * m.word);
        for index in 0..last {
            self.load(value, m.sp, room + index * m.word);
            self.store(value, m.sp, pushed + (last - 1 - index) * m.word);
        }
        self.mov(m.esp, m.sp);
        self.emit(Op::JumpVia(m.method, self.field("Method::_i2i_entry")));
    }

    fn jump_to_compiled_entry(&mut self) {
        self.emit(Op::JumpVia(self.m.method, self.field("Method::_from_compiled_entry")));
    }

    fn load_klass(&mut self) -> Reg {
        self.load(self.m.scratch[0], self.m.receiver, self.m.word);
        self.m.scratch[0]
    }

    /// An unverified entry, which falls into `verified`.
    pub fn check_inline_cache(&mut self, verified: Routine) {
        let (m, miss, klass) = (self.m, self.mention(Routine::InlineCacheMiss), self.load_klass());
        self.demand(verified);
        let mut expected = m.inline_cache;
        if matches!(verified, Routine::Adapter(..)) {
            expected = m.free[2];
            self.load(expected, m.inline_cache, klass::SELF * m.word);
            self.load(m.method, m.inline_cache, klass::VTABLE * m.word);
        }
        self.branch(klass, Test::NotEqual, Operand::Register(expected), miss);
    }

    pub fn vtable_stub(&mut self) {
        let klass = self.load_klass();
        self.load(self.m.method, klass, klass::VTABLE * self.m.word);
        self.jump_to_compiled_entry();
    }

    /// Searches the itable for the interface in the inline cache's register.
    pub fn itable_stub(&mut self) {
        let (m, row) = (self.m, self.load_klass());
        let again = self.program.here();
        self.load(m.method, row, klass::ITABLE * m.word);
        self.add(row, row, 2 * m.word);
        self.branch(m.method, Test::NotEqual, Operand::Register(m.inline_cache), again);
        self.load(m.method, row, (klass::ITABLE - 1) * m.word);
        self.jump_to_compiled_entry();
    }

    /// What a call goes through while its inline cache is being changed.
    pub fn inline_cache_stub(&mut self, method: usize) {
        self.constant(self.m.inline_cache, self.addresses.methods[method].klass);
        self.jump(self.entry_from_compiled(method, Part::Unverified));
    }

    /// A method handle's linker is a native nmethod that only jumps on.
    pub fn link_to_target(&mut self) {
        let mut nmethod = Nmethod::new(self, self.linker(), Tier::Native, 0);
        self.patchable_entry();
        self.vtable_stub();
        self.bind(nmethod.frame_complete);
        nmethod.stubs = nmethod.frame_complete;
        self.nmethods.insert((self.linker(), None), nmethod);
    }

    /// The linker's entry from the interpreter (`methodHandles_*.cpp`). It drops the last
    /// argument, a member name, but leaves the sender sp as it was. Our member name is
    /// the Method itself.
    pub fn interpreted_linker(&mut self) {
        let m = self.m;
        let return_address = m.link.unwrap_or(m.free[0]);
        self.take_return_address(return_address);
        self.pop_value(m.method);
        self.give_return_address(return_address);
        self.emit(Op::JumpVia(m.method, self.field("Method::_from_interpreted_entry")));
    }

    /// Calls the arraycopy stub.
    pub fn copy(&mut self, words: u32) {
        let [from, to, count, _] = self.m.arguments;
        let array = self.memory.allocate(u64::from(words + 1) * self.m.word as u64);
        self.constant(from, array + self.m.word as u64);
        self.constant(to, array);
        self.constant(count, words.into());
        let call = self.far_call(Routine::ArrayCopy);
        self.emit_call(call);
    }

    /// Its blob gives no frame size. On arm it saves registers and makes no frame record.
    pub fn array_copy(&mut self) {
        let (m, [from, to, count, value]) = (self.m, self.m.arguments);
        let saved = &m.preserved[..2];
        if m.arch == Arch::Arm {
            self.push(saved)
        } else {
            self.enter()
        }
        self.count_down(count, |jvm| {
            jvm.load(value, from, 0);
            jvm.store(value, to, 0);
            jvm.add(from, from, m.word);
            jvm.add(to, to, m.word);
        });
        if m.arch == Arch::Arm {
            self.pop(saved)
        } else {
            self.leave()
        }
        self.emit(Op::Return);
    }

    /// Calls the stub that fills an array.
    pub fn fill(&mut self, words: u32) {
        let ([to, _, count, _], array) =
            (self.m.arguments, self.memory.allocate(u64::from(words) * self.m.word as u64));
        self.constant(to, array);
        self.constant(count, words.into());
        let call = self.far_call(Routine::ArrayFill);
        self.emit_call(call);
    }

    pub fn array_fill(&mut self) {
        let (m, [to, value, count, _]) = (self.m, self.m.arguments);
        self.enter();
        if m.arch == Arch::Aarch64 {
            self.fill_words();
        } else {
            self.count_down(count, |jvm| {
                jvm.store(value, to, 0);
                jvm.add(to, to, m.word);
            });
        }
        self.leave();
        self.emit(Op::Return);
    }

    /// `MacroAssembler::fill_words`, less its odd word. It jumps into a run of eight stores, so
    /// that its first round does the odd pairs.
    fn fill_words(&mut self) {
        let [to, value, count, _] = self.m.arguments;
        let (odd, [t, v, c]) = (8, [to, value, count].map(u32::from));
        // and x8, count, #14
        self.encoded(0x927f_0808 | c << 5);
        self.emit(Op::Subtract { to: count, right: odd });
        self.emit(Op::Index { to, base: to, index: odd, shift: 3, down: false });
        // adr x9, the end of the stores; sub x9, x9, x8, lsl #1; br x9
        [0x1000_0189, 0xcb08_0529, 0xd61f_0120].into_iter().for_each(|word| self.encoded(word));
        self.add(to, to, 128);
        // stp value, value, [to, #16 * pair]
        (-8..0i32).for_each(|pair| {
            self.encoded(0xa900_0000 | ((2 * pair) & 0x7f).cast_unsigned() << 15 | v << 10 | t << 5 | v)
        });
        // subs count, count, #16; b.ge to the addition
        [0xf100_4000 | c << 5 | c, 0x54ff_feca].into_iter().for_each(|word| self.encoded(word));
    }

    /// On x86_64 a word lies between its return address and its saved frame pointer.
    pub fn entry_barrier_stub(&mut self) {
        let (has_cookie, arguments) = (self.m.arch == Arch::X86_64, &self.m.arguments.to_owned()[..2]);
        if has_cookie {
            self.emit(Op::Encoded(PUSH_COOKIE.into()));
        }
        self.enter();
        self.push(arguments);
        self.call_leaf(Vm::EntryBarrier);
        self.pop(arguments);
        self.leave();
        self.move_sp(if has_cookie { self.m.word } else { 0 });
        self.emit(Op::Return);
    }

    /// The bytes of the frame that `save_live_registers` builds.
    pub fn saved_registers_size(&self) -> i32 {
        self.m.aligned(SAVED_REGISTERS)
    }

    /// Builds the frame of `RegisterSaver`, and leaves the registers out.
    /// `is_lr_saved` says that arm's return address is on the stack already.
    pub fn save_live_registers(&mut self, is_lr_saved: bool) {
        match (self.m.arch, is_lr_saved) {
            (Arch::Arm, true) => self.push(&[self.m.fp]),
            (Arch::Arm, false) => self.push(&self.frame_record()),
            _ => self.enter(),
        }
        self.frame_size = self.saved_registers_size();
        self.move_sp(2 * self.m.word - self.frame_size);
    }

    /// Those of the registers in that frame that matter here, each with its offset.
    /// Only arm does not save the frame pointer a second time.
    fn saved(&self, live: &[Reg]) -> Vec<(Reg, i32)> {
        let fp = (self.m.arch != Arch::Arm).then_some(self.m.fp);
        live.iter().copied().chain(fp).zip((0..).step_by(self.m.word as usize)).collect()
    }

    /// Builds that frame, with `live` in its lowest words.
    pub fn save_registers(&mut self, live: &[Reg]) {
        self.save_live_registers(false);
        self.saved(live).into_iter().for_each(|(reg, offset)| self.store(reg, self.m.sp, offset));
    }

    /// Reloads `live`, and leaves only the frame record on the stack.
    pub fn restore_saved_registers(&mut self, live: &[Reg]) {
        self.saved(live).into_iter().for_each(|(reg, offset)| self.load(reg, self.m.sp, offset));
        self.move_sp(self.frame_size - 2 * self.m.word);
    }

    /// Where a call goes until it is linked (`generate_resolve_blob`). It puts the VM's
    /// answers among the saved registers, and so reloads them with the arguments.
    pub fn resolve_stub(&mut self) {
        let (m, entry) = (self.m, self.m.free[0]);
        let target = if m.link.is_some() { m.scratch[0] } else { entry };
        let mut live = vec![target, m.method, m.receiver];
        live.extend(m.link.filter(|_| m.arch == Arch::Arm));
        self.save_registers(&live);
        self.with_anchor(m.sp, m.arch == Arch::Arm, |jvm| _ = jvm.call_runtime(Vm::ResolveCall));
        self.load(m.method, m.thread, Machine::CALLEE_TARGET);
        self.store(m.method, m.sp, m.word);
        self.store(entry, m.sp, 0);
        self.restore_saved_registers(&live);
        if m.arch == Arch::Aarch64 {
            self.leave()
        } else {
            self.pop(&self.frame_record())
        }
        self.emit(Op::JumpTo(target));
    }

    /// The VM's side of that. Returns the callee's entry, and leaves its Method in the thread.
    pub fn resolve_call(&mut self) {
        let (m, key, [method, thread, _]) = (self.m, self.m.arguments[1], self.m.free);
        self.load_from_thread(key, self.anchor("_last_Java_sp"));
        self.load(key, key, self.saved_registers_size() - m.word);
        self.look_up(Table::Callees);
        self.constant(thread, self.addresses.thread);
        self.store(method, thread, Machine::CALLEE_TARGET);
        self.load_field(m.free[0], method, "Method::_from_compiled_entry");
    }

    /// Serves a return poll. The polling frame is gone, so this returns to its caller.
    pub fn safepoint_blob(&mut self) {
        self.save_live_registers(false);
        self.with_anchor(self.m.sp, false, |jvm| _ = jvm.call_runtime(Vm::HandlePoll));
        self.move_sp(self.frame_size - 2 * self.m.word);
        self.pop(&self.frame_record());
        self.emit(Op::Return);
    }
}
