//! What the JIT compiler and the collector do to code while the program runs.
//!
//! Each block has been assembled beforehand, and compiling it copies it from a template.

use framecheck_recording::{Arch, Rewrite};

use super::codemap::Owner;
use super::layout::Layout;
use super::runtime::Routine;
use super::unit::{Entries, Kind, Unit};
use crate::Placement;
use crate::emit::{Label, Masm, Op, Operand, Test};

/// A place in the library at which code is copied.
pub(super) struct Write {
    piece: usize,
    /// The piece is a patch, and what it has covered is put back.
    undoes: bool,
    template: u32,
    /// The call that copies, and its return address.
    call: [Label; 2],
}

impl Write {
    pub fn placement(&self, unit: &Unit<'_>, layout: &Layout) -> Placement {
        let piece = &unit.pieces[self.piece];
        let mut placement = Placement { from: Some(layout.address(self.call[1])), ..layout.placement(piece) };
        if let (Kind::Patch(over), true) = (&piece.kind, self.undoes) {
            let start = layout.code.address(*over);
            placement.home = start..start + (placement.home.end - placement.home.start);
        }
        placement
    }
}

impl Unit<'_> {
    /// The blocks whose owner `chosen` accepts, each with its node and payload.
    fn blocks(&self, chosen: impl Fn(Owner) -> bool) -> Vec<(usize, (u32, u32))> {
        let blocks = self.pieces.iter().enumerate().filter_map(|(index, piece)| match &piece.kind {
            Kind::Block(block) if chosen(block.owner) => Some((index, block.node)),
            _ => None,
        });
        blocks.collect()
    }

    /// Installs a function's loop, and then makes it reachable.
    pub fn generate_compile_loop(&mut self, function: usize) {
        self.install(|owner| owner == Owner { function: Some(function), guard: None });
        self.redirect(function, true);
    }

    /// Installs the bridge of a guard that has failed, and then patches the guard.
    pub fn generate_compile_bridge(&mut self, guard: usize) {
        self.install(|owner| owner.guard == Some(guard));
        self.guards[guard].patch.into_iter().for_each(|patch| self.write_code(patch, false));
    }

    /// Removes the nodes of a loop and its bridges. Their code stays until it is overwritten.
    pub fn generate_free_loop(&mut self, function: usize) {
        self.redirect(function, false);
        for (piece, _) in self.blocks(|owner| owner.function == Some(function)) {
            self.emit(Op::Constant {
                to: self.m.args[1],
                value: self.address(self.pieces[piece].frames.start),
            });
            self.call_routine(Routine::CodemapDel);
        }
    }

    fn install(&mut self, chosen: impl Fn(Owner) -> bool) {
        for (piece, (node, payload)) in self.blocks(chosen) {
            self.write_code(piece, false);
            self.set_arguments(&[node, self.address(self.pieces[piece].frames.start), payload]);
            self.call_routine(Routine::CodemapAdd);
        }
    }

    /// Sends the calls of `function` to its loop, or back to the interpreter.
    fn redirect(&mut self, function: usize, to_loop: bool) {
        let Entries { compiled, interpreted, code_object } = self.entries[function];
        self.set_arguments(&[code_object, self.address(if to_loop { compiled } else { interpreted })]);
        self.store(self.m.args[1], self.m.args[0], 0);
        if let Some(patch) = self.callbacks.get(&function).and_then(|callback| callback.patch) {
            self.write_code(patch, !to_loop);
        }
    }

    /// How many bytes of a piece are copied at a time. A patch may not touch its neighbours.
    fn unit_of_copy(&self, piece: usize) -> u32 {
        match (&self.pieces[piece].kind, self.m.arch) {
            (Kind::Patch(_), Arch::X86_64) => 1,
            (Kind::Patch(_), _) => 4,
            _ => self.m.word as u32,
        }
    }

    fn write_code(&mut self, piece: usize, undoes: bool) {
        let (unit, start) = (self.unit_of_copy(piece), self.pieces[piece].frames.start);
        let home = self.draft.map(|draft| draft.home(&self.pieces[piece])).unwrap_or_default();
        let size = ((home.end - home.start) as u32).next_multiple_of(unit);
        let template = self.heap.reserve(size as usize);
        self.set_arguments(&[self.address(start), template, template + size]);
        let call = [self.program.here(), self.call_routine(Routine::Copy(unit))];
        self.writes.push(Write { piece, undoes, template, call });
    }

    /// Copies to the first argument, from the second up to the third, and tells the processor.
    pub fn generate_copy(&mut self, unit: u32) {
        let ([to, from, end, value], first) = (self.m.args, self.m.kept[0]);
        self.mov(first, to);
        let again = self.program.here();
        match (self.m.arch, unit) {
            // mov cl, [rsi]; mov [rdi], cl
            (Arch::X86_64, 1) => {
                [[0x8a, 0x0e], [0x88, 0x0f]].iter().for_each(|it| self.emit(Op::Encoded(it.into())))
            }
            // ldr w3, [x1]; str w3, [x0]
            (Arch::Aarch64, 4) => self.encode_all(&[0xb940_0023, 0xb900_0003]),
            _ => {
                self.load(value, from, 0);
                self.store(value, to, 0);
            }
        }
        self.add(to, to, unit as i32);
        self.add(from, from, unit as i32);
        self.branch(from, Test::NotEqual, Operand::Register(end), again);
        match self.m.arch {
            Arch::X86_64 => {}
            Arch::Aarch64 => {
                // No cache line is shorter.
                self.emit(Op::Mask { to: from, from: first, alignment: 16 });
                let again = self.program.here();
                // dc cvau, x1; dsb ish; ic ivau, x1
                self.encode_all(&[0xd50b_7b21, 0xd503_3b9f, 0xd50b_7521]);
                self.add(from, from, 16);
                self.branch(to, Test::Above, Operand::Register(from), again);
                // dsb ish; isb
                self.encode_all(&[0xd503_3b9f, 0xd503_3fdf]);
            }
            Arch::Arm => {
                self.mov(from, to);
                self.mov(to, first);
                self.emit(Op::Constant { to: end, value: 0 });
                // cacheflush, by `svc 0`
                self.emit(Op::Constant { to: 7, value: 0xf_0002 });
                self.encoded(0xef00_0000);
            }
        }
    }

    pub fn fill_templates(&mut self, layout: &Layout) {
        for index in 0..self.writes.len() {
            let home = self.writes[index].placement(self, layout).home;
            self.heap.write(self.writes[index].template, layout.bytes(&home));
        }
    }

    pub fn rewrites(&self, layout: &Layout) -> Vec<Rewrite> {
        let rewrites = self.writes.iter().map(|write| {
            let (placement, [starts, ends]) =
                (write.placement(self, layout), write.call.map(|it| layout.address(it)));
            let size = (placement.home.end - placement.home.start)
                .next_multiple_of(self.unit_of_copy(write.piece).into());
            let range = placement.address..placement.address + size;
            Rewrite { starts, ends, range, instructions: layout.instructions(&placement).collect() }
        });
        rewrites.collect()
    }
}
