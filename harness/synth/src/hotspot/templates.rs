//! The interpreter's code for each bytecode (`templateTable_*.cpp`). No value is
//! cached in a register between two.

use framecheck_recording::Arch;

use super::bytecode::Opcode;
use super::jvm::Jvm;
use super::machine::Slot;
use super::memory::Word;
use super::routine::Routine;
use super::vm::Vm;
use crate::Role;
use crate::emit::{Masm, Op, Operand, Test, Width};

impl Opcode {
    pub fn name(self) -> &'static str {
        match self {
            Self::Nop => "nop",
            Self::LdcW => "ldc_w",
            Self::Iload => "iload",
            Self::Aload0 => "aload_0",
            Self::Istore => "istore",
            Self::Pop => "pop",
            Self::Dup => "dup",
            Self::Iadd => "iadd",
            Self::IfIcmpne => "if_icmpne",
            Self::IfIcmpgt => "if_icmpgt",
            Self::IfIcmple => "if_icmple",
            Self::Goto => "goto",
            Self::Return => "return",
            Self::Getstatic => "getstatic",
            Self::Putstatic => "putstatic",
            Self::Invokevirtual => "invokevirtual",
            Self::New => "new",
            Self::Athrow => "athrow",
            Self::GotoW => "goto_w",
        }
    }
}

impl Jvm<'_> {
    pub fn template(&mut self, opcode: Opcode) {
        let m = self.m;
        // The one instruction at which the judge learns which bytecode this is.
        (self.is_at_bytecode, self.program.origin.role) = (true, Role::Dispatched(m.bcp));
        self.emit(Op::Work(opcode as u32));
        self.program.origin.role = Role::Body;
        match opcode {
            Opcode::IfIcmpne => self.branch_template(Some(Test::NotEqual)),
            Opcode::IfIcmpgt => self.branch_template(Some(Test::Above)),
            Opcode::IfIcmple => self.branch_template(Some(Test::AtMost)),
            Opcode::Goto => self.branch_template(None),
            Opcode::GotoW => self.migrate(),
            Opcode::Invokevirtual => self.invoke(),
            Opcode::Return => {
                self.remove_activation(m.link.unwrap_or(m.bcp));
                self.emit(if m.link.is_some() { Op::Return } else { Op::JumpTo(m.bcp) });
            }
            Opcode::Athrow => {
                self.pop_value(m.free[0]);
                self.jump(Routine::ThrowEntry);
            }
            _ => {
                let length = self.straight_template(opcode);
                self.dispatch(length);
            }
        }
    }

    /// A bytecode that goes on to the next. Returns its length.
    fn straight_template(&mut self, opcode: Opcode) -> u8 {
        let (m, [value, other, _]) = (self.m, self.m.free);
        let (length, pushes) = match opcode {
            Opcode::Aload0 | Opcode::Dup | Opcode::Iadd => (1, true),
            Opcode::Iload | Opcode::Istore => (2, opcode == Opcode::Iload),
            Opcode::LdcW | Opcode::Getstatic => (3, true),
            Opcode::Putstatic | Opcode::New => (3, false),
            _ => (1, false),
        };
        match length {
            2 => {
                self.load_operand(other, 1, Width::Byte);
                self.words_below(other, m.locals, other);
            }
            3 => {
                self.load_cache_entry(other);
                self.load(other, other, 0);
            }
            _ => {}
        }
        match opcode {
            Opcode::Aload0 => self.load(value, m.locals, 0),
            Opcode::LdcW => self.mov(value, other),
            Opcode::Iload | Opcode::Getstatic => self.load(value, other, 0),
            Opcode::Istore | Opcode::Putstatic => {
                self.pop_value(value);
                self.store(value, other, 0);
            }
            Opcode::Pop => self.add(m.esp, m.esp, m.word),
            Opcode::Dup => self.load(value, m.esp, 0),
            Opcode::Iadd => {
                self.pop_value(value);
                self.pop_value(other);
                self.add_register(value, other);
            }
            Opcode::New => self.call_vm_at_bytecode(|_| Op::CallTo(other)),
            _ => {}
        }
        if pushes {
            self.push_value(value);
        }
        length
    }

    fn call_vm_at_bytecode(&mut self, target: impl FnOnce(&mut Self) -> Op) {
        let back = self.call_vm(target);
        self.carried.push((back, true, true));
    }

    /// The distance is chosen without a branch, so that the whole template runs
    /// whichever way a case goes.
    fn branch_template(&mut self, test: Option<Test>) {
        let (m, [distance, left, right]) = (self.m, self.m.free);
        self.load_operand(distance, 2, Width::Byte);
        self.load_operand(left, 1, Width::SignedByte);
        self.emit(Op::Index { to: distance, base: distance, index: left, shift: 8, down: false });
        if let Some(test) = test {
            let length = m.scratch[1];
            self.pop_value(right);
            self.pop_value(left);
            self.constant(length, 3);
            self.emit(Op::Compare(left, Operand::Register(right)));
            self.emit(Op::Select { test: test.opposite(), to: distance, from: length });
        }
        self.add_register(m.bcp, distance);
        self.is_at_bytecode = false;
        self.dispatch(0);
    }

    /// An invoke gives a return address from a table, and jumps.
    fn invoke(&mut self) {
        let (m, table) = (self.m, self.m.free[1]);
        let return_entry = Word::Code(self.mention(Routine::ReturnEntry));
        let address = self.memory.add_words(&[return_entry]);
        self.save(m.bcp, Slot::Bcp);
        self.load_cache_entry(table);
        self.load(m.method, table, 0);
        self.constant(table, address);
        self.load_return_address(table, 0);
        let last_sp = if m.arch == Arch::X86_64 { m.sender_sp } else { m.esp };
        self.add(m.sender_sp, m.sp, if m.link.is_none() { m.word } else { 0 });
        self.save(last_sp, Slot::LastSp);
        self.emit(Op::JumpVia(m.method, self.field("Method::_from_interpreted_entry")));
    }

    /// On-stack replacement: the frame makes way for that of an nmethod.
    fn migrate(&mut self) {
        let (m, nmethod) = (self.m, self.m.preserved[0]);
        self.call_vm_at_bytecode(|jvm| jvm.far_call(Routine::Vm(Vm::CounterOverflow)));
        self.mov(nmethod, m.free[0]);
        self.call_vm_at_bytecode(|jvm| jvm.far_call(Routine::Vm(Vm::MigrationBegin)));
        self.is_at_bytecode = false;
        self.remove_activation_for_osr();
        self.emit(Op::JumpVia(nmethod, self.field("nmethod::_osr_entry_point")));
    }
}
