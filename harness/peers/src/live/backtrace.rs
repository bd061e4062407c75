//! nongnu libunwind's `unw_backtrace`, with tables from `_U_dyn_register`.
//!
//! It has a cache and an interpreter of its own, apart from those of `unw_step`.

use std::ffi::{c_int, c_void};

use framecheck_recording::Frame;

use super::Local;
use crate::library::{Library, symbol};
use crate::libunwind::{DynamicInfo, PACKAGE};
use crate::target::Loaded;
use crate::{Failure, MOST_FRAMES, Walk};

pub(crate) struct Backtrace {
    library: Library,
    register: unsafe extern "C" fn(*mut DynamicInfo),
    cancel: unsafe extern "C" fn(*mut DynamicInfo),
    flush_cache: unsafe extern "C" fn(*mut c_void, u64, u64),
    backtrace: unsafe extern "C" fn(*mut u64, c_int) -> c_int,
    space: *const *mut c_void,
    /// libunwind has linked these into its list.
    registered: Vec<*mut DynamicInfo>,
    pcs: Vec<u64>,
}

impl Backtrace {
    pub fn open() -> Result<Self, Failure> {
        let library = Library::open("libunwind.so.8")?;
        Ok(Self {
            register: symbol!(library, "_U_dyn_register"),
            cancel: symbol!(library, "_U_dyn_cancel"),
            flush_cache: symbol!(library, "_Ux86_64_flush_cache"),
            backtrace: symbol!(library, "unw_backtrace"),
            space: symbol!(library, "_ULx86_64_local_addr_space"),
            registered: Vec::new(),
            pcs: vec![0; MOST_FRAMES],
            library,
        })
    }
}

impl Local for Backtrace {
    const GIVES_SP: bool = false;

    fn version(&self) -> String {
        self.library.version(PACKAGE)
    }

    fn deregister(&mut self) {
        for info in self.registered.drain(..) {
            // SAFETY: it has been registered.
            unsafe { (self.cancel)(info) };
            // SAFETY: it came from a box, and libunwind has let go of it.
            drop(unsafe { Box::from_raw(info) });
        }
        // SAFETY: it is the address of libunwind's variable.
        let space = unsafe { *self.space };
        // SAFETY: that variable holds this process's address space.
        unsafe { (self.flush_cache)(space, 0, 0) };
    }

    fn register(&mut self, file: &Loaded) {
        let Some(info) = DynamicInfo::of(file) else { return };
        let info = *self.registered.push_mut(Box::into_raw(info.into()));
        // SAFETY: it stays where it is until it is cancelled, and its table is in memory.
        unsafe { (self.register)(info) };
    }

    /// It cannot say that it stopped early.
    fn walk(&mut self) -> Walk {
        // SAFETY: the buffer has that length. If the walk faults, that is its verdict.
        let count = unsafe { (self.backtrace)(self.pcs.as_mut_ptr(), self.pcs.len() as c_int) };
        let frames = self.pcs.iter().take(count.try_into().unwrap_or(0)).map(|pc| Frame { pc: *pc, sp: 0 });
        Walk { frames: frames.collect(), ..Walk::default() }
    }
}
