//! Takes numbers off the front of a fuzzer's input.

/// What is left of an input. Beyond its end it reads as zeros.
pub struct Input<'a>(pub &'a [u8]);

impl Input<'_> {
    /// A little-endian number of `size` bytes.
    pub fn number(&mut self, size: usize) -> u64 {
        let (taken, rest) = self.0.split_at(size.min(self.0.len()));
        self.0 = rest;
        taken.iter().rfold(0, |number, byte| number << 8 | u64::from(*byte))
    }

    /// One of `choices`, by a number of `size` bytes.
    pub fn pick<'c, T>(&mut self, size: usize, choices: &'c [T]) -> &'c T {
        &choices[self.number(size) as usize % choices.len()]
    }
}
