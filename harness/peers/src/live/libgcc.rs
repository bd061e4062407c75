//! GCC's `_Unwind_Backtrace`, with tables from `__register_frame`.

use std::ffi::{c_int, c_void};

use framecheck_recording::Frame;

use super::Local;
use crate::library::{Library, symbol};
use crate::target::Loaded;
use crate::{Failure, Walk};

const URC_NO_REASON: c_int = 0;
const URC_NORMAL_STOP: c_int = 4;
const URC_END_OF_STACK: c_int = 5;

type Getter = unsafe extern "C" fn(*mut c_void) -> u64;
type OnFrame = extern "C" fn(*mut c_void, *mut c_void) -> c_int;

pub(crate) struct Libgcc {
    library: Library,
    register: unsafe extern "C" fn(u64),
    deregister: unsafe extern "C" fn(u64),
    backtrace: unsafe extern "C" fn(OnFrame, *mut c_void) -> c_int,
    /// A frame's pc, and its callee's CFA.
    getters: [Getter; 2],
    sections: Vec<u64>,
}

impl Libgcc {
    pub fn open() -> Result<Self, Failure> {
        let library = Library::open("libgcc_s.so.1")?;
        Ok(Self {
            register: symbol!(library, "__register_frame"),
            deregister: symbol!(library, "__deregister_frame"),
            backtrace: symbol!(library, "_Unwind_Backtrace"),
            getters: [symbol!(library, "_Unwind_GetIP"), symbol!(library, "_Unwind_GetCFA")],
            sections: Vec::new(),
            library,
        })
    }
}

impl Local for Libgcc {
    const GIVES_SP: bool = true;

    fn version(&self) -> String {
        self.library.version("libgcc-s1")
    }

    fn deregister(&mut self) {
        // SAFETY: each has been registered, and is still in memory.
        self.sections.drain(..).for_each(|section| unsafe { (self.deregister)(section) });
    }

    /// The whole section goes in one call. Some releases go wrong if it is given FDE by FDE.
    fn register(&mut self, file: &Loaded) {
        let Some([_, (section, _)]) = file.tables() else { return };
        // SAFETY: the section is in memory, and ends in a zero length.
        unsafe { (self.register)(section) };
        self.sections.push(section);
    }

    fn walk(&mut self) -> Walk {
        let mut state = (self.getters, Walk::default());
        // SAFETY: the callback runs only during this call. If the walk faults, that is its verdict.
        let status = unsafe { (self.backtrace)(on_frame, (&raw mut state).cast()) };
        let (_, mut walk) = state;
        // Beyond a frame whose return address is undefined, it reports one more with a pc of zero.
        // Without that, it has ended at code for which it has no table.
        let is_whole = status == URC_END_OF_STACK && walk.frames.pop_if(|frame| frame.pc == 0).is_some();
        walk.stopped = walk.stopped.or((!is_whole).then(|| format!("_Unwind_Backtrace returned {status}")));
        walk
    }
}

extern "C" fn on_frame(context: *mut c_void, state: *mut c_void) -> c_int {
    // SAFETY: it is the state of `walk`, which is waiting for us.
    let (getters, walk) = unsafe { &mut *state.cast::<([Getter; 2], Walk)>() };
    // SAFETY: the context is the one that libgcc has just passed.
    let [pc, sp] = getters.map(|get| unsafe { get(context) });
    if walk.push(Frame { pc, sp }) { URC_NO_REASON } else { URC_NORMAL_STOP }
}
