//! A set of numbers in bounded space, which errs towards holding too many.

use core::ops::{Range, Sub};

use arrayvec::ArrayVec;

/// Up to `N` ranges. When one more is needed, the nearest grows instead.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Spans<T, const N: usize>(ArrayVec<Range<T>, N>);

impl<T: Copy + Ord + Sub<Output = T>, const N: usize> Spans<T, N> {
    /// Adds `new`, and returns whether the set grew.
    pub fn insert(&mut self, new: Range<T>) -> bool {
        if self.0.iter().any(|span| span.start <= new.start && new.end <= span.end) {
            return false;
        }
        let gap = |span: &Range<T>| {
            let (low, high) = (span.end.min(new.end), span.start.max(new.start));
            (low < high).then(|| high - low)
        };
        let full = self.0.is_full();
        match self.0.iter_mut().min_by_key(|span| gap(span)) {
            Some(span) if full || gap(span).is_none() => {
                *span = span.start.min(new.start)..span.end.max(new.end)
            }
            _ => self.0.push(new),
        }
        true
    }

    pub fn overlaps(&self, range: &Range<T>) -> bool {
        self.0.iter().any(|span| span.start < range.end && range.start < span.end)
    }

    pub fn iter(&self) -> impl Iterator<Item = Range<T>> {
        self.0.iter().cloned()
    }
}

#[cfg(test)]
mod tests {
    use super::Spans;

    #[test]
    fn a_full_set_grows_its_nearest_range_and_loses_nothing() {
        let mut spans = Spans::<u64, 2>::default();
        for range in [0..4, 4..8, 100..104, 90..92] {
            assert!(spans.insert(range));
        }
        assert!(spans.iter().eq([0..8, 90..104]));
        assert!(!spans.insert(95..96));
        assert!(!spans.overlaps(&(8..90)));
    }
}
