//! The library's data, and what it has from `malloc`.

use framecheck_recording::Arch;

/// `vmprof_stack.h`: the kinds of entry on the shadow stack that vmprof acts on.
pub(super) const CODE_TAG: u32 = 1;
pub(super) const JITTED_TAG: u32 = 3;
/// Where nothing is mapped.
pub(super) const WILD: u32 = 0xdead_bee0;
/// The id of no function of any case.
pub(super) const FOREIGN_ID: u32 = 0x0bad_c0dc;
/// `threadlocal.c`: the `ready` of the list's head, and of a thread's block.
const HEAD_MARK: u32 = u32::MAX;
const THREAD_MARK: u32 = 42;

/// Words of `pypy_threadlocal_s`.
#[derive(Clone, Copy)]
pub(super) enum Local {
    ShadowStack = 9,
    /// Where the next CODE entry is allocated.
    FreeEntry,
}

/// Words of a jitframe, which here serves an activation in all its forms.
#[derive(Clone, Copy)]
pub(super) enum Field {
    /// Points at a word with the address of the code that goes on from here.
    Descr = 2,
    /// A callee has made it nonzero.
    Forced,
    GcMap,
    /// Room for two registers.
    Spills,
    /// One for each level of loops.
    Counters = 7,
}

/// Words of the library's data, which follow the counters of the `if` statements.
#[derive(Clone, Copy)]
pub(super) enum Global {
    RootStackTop,
    StackEnd,
    StackLength,
    Exception,
}

/// Far more than any image's stack.
pub(super) const STACK_LENGTH: u32 = 1 << 30;

/// A segment that grows.
pub(super) struct Arena {
    address: u32,
    word: usize,
    pub bytes: Vec<u8>,
}

impl Arena {
    pub fn new(arch: Arch, address: u64) -> Self {
        Self { address: address as u32, word: arch.word(), bytes: Vec::new() }
    }

    pub fn next_address(&self) -> u32 {
        self.address + self.bytes.len() as u32
    }

    /// Adds zeros, up to a whole word, and returns their address.
    pub fn reserve(&mut self, bytes: usize) -> u32 {
        let address = self.next_address();
        self.bytes.resize(self.bytes.len() + bytes.next_multiple_of(self.word), 0);
        address
    }

    /// Adds words, and returns their address.
    pub fn add(&mut self, words: &[u32]) -> u32 {
        let address = self.reserve(words.len() * self.word);
        self.set(address, words);
        address
    }

    pub fn set(&mut self, address: u32, words: &[u32]) {
        for (address, word) in (address..).step_by(self.word).zip(words) {
            self.write(address, &word.to_le_bytes());
        }
    }

    pub fn write(&mut self, address: u32, bytes: &[u8]) {
        self.bytes[(address - self.address) as usize..][..bytes.len()].copy_from_slice(bytes);
    }
}

/// Writes the circular list of threads, and returns the block of the one that runs. The others
/// have a stack on either side of its own, and something on their shadow stacks.
pub(super) fn add_threads(data: &mut Arena, heap: &mut Arena, depth: usize, stack_end: u32) -> u32 {
    let (word, head) = (data.word as u32, data.add(&[HEAD_MARK, 0, 0, 0]));
    let (foreign, entries) = (heap.add(&[0, FOREIGN_ID, CODE_TAG]), heap.reserve(3 * depth * heap.word));
    let threads = [(stack_end + (8 << 20), foreign), (stack_end, 0), (head - (8 << 20), foreign)];
    let blocks = threads.map(|_| heap.reserve((Local::FreeEntry as usize + 1) * heap.word));
    let ring = [head, blocks[0], blocks[1], blocks[2], head];
    for (&[previous, block, next], (stack_end, shadow_stack)) in ring.array_windows().zip(threads) {
        heap.set(block, &[THREAD_MARK, stack_end, previous, next]);
        heap.set(block + Local::ShadowStack as u32 * word, &[shadow_stack, entries]);
    }
    data.set(head + 2 * word, &[blocks[2], blocks[0]]);
    blocks[1]
}
