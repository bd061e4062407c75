//! Turns a runaway allocation into a crash. libFuzzer's `-malloc_limit_mb` needs a sanitizer's
//! hooks, and stable Rust has none.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ptr::null_mut;

use framecheck_recording::file::format::LARGEST_MEMORY;

/// No format allows more in one piece than a recording's does.
const LARGEST: usize = LARGEST_MEMORY as usize;

struct Limited;

#[global_allocator]
static ALLOCATOR: Limited = Limited;

// SAFETY: each request is either refused, which an allocator may do, or passed on to `System`.
unsafe impl GlobalAlloc for Limited {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are those that `System` asks for.
        if layout.size() > LARGEST { null_mut() } else { unsafe { System.alloc(layout) } }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as in `alloc`.
        if layout.size() > LARGEST { null_mut() } else { unsafe { System.alloc_zeroed(layout) } }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `pointer` came from `System`, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}
