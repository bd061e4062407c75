//! The registers that Linux saves for a signal handler.

use framecheck_core::{Address, Arch, Context, Error, Memory, Mode, Pc, Reg, Region};

const EINTR: u64 = 4;

/// Byte offsets in `ucontext_t` (`arch/*/include/uapi/asm/sigcontext.h` and
/// `ucontext.h`, Linux 6.1), and the C convention's registers.
struct Fields {
    /// Of the first saved register.
    first: usize,
    /// The place of each DWARF register among them, unless that is its number.
    order: &'static [usize],
    general: u8,
    pc: usize,
    status: usize,
    arguments: &'static [u8],
}

fn fields(arch: Arch) -> Fields {
    match arch {
        Arch::X86_64 => {
            let order = &[13, 12, 14, 11, 9, 8, 10, 15, 0, 1, 2, 3, 4, 5, 6, 7];
            Fields { first: 40, order, general: 16, pc: 168, status: 176, arguments: &[5, 4, 1, 2, 8, 9] }
        }
        Arch::Aarch64 => Fields {
            first: 184,
            order: &[],
            general: 32,
            pc: 440,
            status: 448,
            arguments: &[0, 1, 2, 3, 4, 5, 6, 7],
        },
        Arch::Arm => {
            Fields { first: 32, order: &[], general: 15, pc: 92, status: 96, arguments: &[0, 1, 2, 3] }
        }
    }
}

/// A `ucontext_t`, as bytes, of any architecture.
///
/// In a handler, make the bytes from its third argument. What is written takes
/// effect when the handler returns.
#[derive(Debug)]
pub struct SignalContext<B> {
    arch: Arch,
    bytes: B,
}

/// How many bytes of a `ucontext_t` a [`SignalContext`] needs.
pub fn signal_context_size(arch: Arch) -> usize {
    fields(arch).status + usize::from(arch.abi().word)
}

impl<B: AsRef<[u8]>> SignalContext<B> {
    /// Returns `None` if there are fewer bytes than [`signal_context_size`].
    pub fn new(arch: Arch, bytes: B) -> Option<Self> {
        (bytes.as_ref().len() >= signal_context_size(arch)).then_some(Self { arch, bytes })
    }

    fn word(&self, offset: usize) -> u64 {
        Region { start: Address(0), bytes: self.bytes.as_ref() }
            .word(self.arch, Address(offset as u64))
            .unwrap_or_default()
    }

    fn offset(&self, reg: Reg) -> Option<usize> {
        let Fields { first, order, general, .. } = fields(self.arch);
        let index = order.get(usize::from(reg.0)).copied().unwrap_or(reg.0.into());
        (reg.0 < general).then(|| first + index * usize::from(self.arch.abi().word))
    }

    /// A general register.
    pub fn register(&self, reg: Reg) -> Option<u64> {
        self.offset(reg).map(|offset| self.word(offset))
    }

    /// The instruction that runs next.
    pub fn pc(&self) -> Pc {
        let Fields { pc, status, .. } = fields(self.arch);
        Pc { mode: Mode::of_status(self.arch, self.word(status)), ..Pc::interrupted(Address(self.word(pc))) }
    }

    /// The stack pointer.
    pub fn sp(&self) -> u64 {
        self.register(self.arch.abi().sp).unwrap_or_default()
    }

    /// The conventional frame pointer: rbp, x29 or r11. It may hold anything.
    pub fn fp(&self) -> u64 {
        self.register(self.arch.abi().fp).unwrap_or_default()
    }

    /// The link register; x86_64 has none.
    pub fn link(&self) -> Option<u64> {
        self.register(self.arch.abi().link?)
    }

    /// The register of a C function's integer argument, counted from 0.
    pub fn argument_register(&self, index: usize) -> Option<Reg> {
        fields(self.arch).arguments.get(index).copied().map(Reg)
    }

    /// An integer argument, at a function's entry, if it is in a register.
    pub fn argument(&self, index: usize) -> Option<u64> {
        self.register(self.argument_register(index)?)
    }

    /// The result of a function or system call that has just returned.
    pub fn return_value(&self) -> u64 {
        self.register(Reg(0)).unwrap_or_default()
    }

    /// The newest frame, for a walk.
    pub fn context(&self) -> Context {
        Context { pc: self.pc(), registers: (0..).map_while(|number| self.register(Reg(number))).collect() }
    }

    /// Whether the next instruction is a system call. The kernel moves the pc
    /// back to one that it will restart.
    pub fn is_at_system_call(&self, memory: &dyn Memory) -> bool {
        is_system_call(self.arch, memory, self.pc())
    }

    /// Whether this signal has made a system call fail with `EINTR`.
    pub fn has_interrupted_system_call(&self, memory: &dyn Memory) -> bool {
        let (pc, unused_bits) = (self.pc(), 64 - 8 * self.arch.abi().word);
        let call = pc.address.offset(-(system_call(self.arch, pc).0 as i64));
        self.return_value() == EINTR.wrapping_neg() << unused_bits >> unused_bits
            && call.is_ok_and(|address| is_system_call(self.arch, memory, Pc { address, ..pc }))
    }
}

impl<B: AsRef<[u8]> + AsMut<[u8]>> SignalContext<B> {
    fn set_word(&mut self, offset: usize, value: u64) {
        let word = usize::from(self.arch.abi().word);
        for (byte, new) in self.bytes.as_mut().iter_mut().skip(offset).take(word).zip(value.to_le_bytes()) {
            *byte = new;
        }
    }

    /// Sets a general register, such as [`Abi::sp`](framecheck_core::Abi::sp)
    /// or an [argument's](Self::argument_register). Any other number is ignored.
    pub fn set_register(&mut self, reg: Reg, value: u64) {
        if let Some(offset) = self.offset(reg) {
            self.set_word(offset, value);
        }
    }

    /// Sets the result that the interrupted code will see.
    pub fn set_return_value(&mut self, value: u64) {
        self.set_register(Reg(0), value);
    }

    /// Sets the instruction that runs next, and on arm its instruction set.
    pub fn set_pc(&mut self, pc: Pc) {
        let Fields { pc: field, status, .. } = fields(self.arch);
        self.set_word(field, pc.address.0);
        self.set_word(status, pc.mode.in_status(self.arch, self.word(status)));
    }

    /// Returns from a function that has no frame at this instruction.
    ///
    /// # Errors
    /// Fails, and changes nothing, if the return address is unreadable.
    pub fn return_from_leaf(&mut self, memory: &dyn Memory) -> Result<(), Error> {
        let abi = self.arch.abi();
        let caller = abi.entry_layout().apply(abi, memory, &self.context().registers)?;
        self.set_register(abi.sp, caller.registers.get(abi.sp)?);
        self.set_pc(caller.pc);
        Ok(())
    }
}

/// The length, mask and bits of a system call instruction.
fn system_call(arch: Arch, pc: Pc) -> (usize, u64, u64) {
    match arch {
        Arch::X86_64 => (2, 0xffff, 0x050f),
        Arch::Aarch64 => (4, 0xffe0_001f, 0xd400_0001),
        Arch::Arm if pc.mode.is_thumb() => (2, 0xff00, 0xdf00),
        Arch::Arm => (4, 0xff00_0000, 0xef00_0000),
    }
}

/// Whether the instruction at `pc` is a system call.
pub fn is_system_call(arch: Arch, memory: &dyn Memory, pc: Pc) -> bool {
    let (length, mask, bits) = system_call(arch, pc);
    memory.unsigned(pc.address, length).is_ok_and(|instruction| instruction & mask == bits)
}
