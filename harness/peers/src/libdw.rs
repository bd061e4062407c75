//! elfutils' libdw, through `dwfl_attach_state`. The types are those of its `libdwfl.h`, 0.188.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::IntoRawFd;
use std::ptr::null_mut;

use framecheck_recording::{Arch, Frame, Registers};
use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::library::{Library, symbol};
use crate::target::Target;
use crate::{Failure, Walk, Walker};

type Handle = *mut c_void;
type OnFrame = extern "C" fn(Handle, *mut c_void) -> c_int;

/// The process and its only thread.
const ID: c_int = 1;
/// The number by which later releases take the mask of pointer authentication, as if it were a register.
const MASK: c_int = -2;

/// `Dwfl_Callbacks`. Files are reported whole, and there are no others to find.
#[repr(C)]
struct Finders {
    find_elf: extern "C" fn() -> c_int,
    find_debuginfo: extern "C" fn() -> c_int,
    unused: [usize; 2],
}

/// `Dwfl_Thread_Callbacks`.
#[repr(C)]
struct Accessors {
    next_thread: extern "C" fn(Handle, *mut c_void, *mut *mut c_void) -> c_int,
    get_thread: usize,
    memory_read: extern "C" fn(Handle, u64, *mut u64, *mut c_void) -> bool,
    set_initial_registers: extern "C" fn(Handle, *mut c_void) -> bool,
    unused: [usize; 2],
}

static FINDERS: Finders = Finders { find_elf: not_found, find_debuginfo: not_found, unused: [0; 2] };
static ACCESSORS: Accessors =
    Accessors { next_thread, get_thread: 0, memory_read, set_initial_registers, unused: [0; 2] };

#[derive(Clone, Copy)]
struct Api {
    begin: unsafe extern "C" fn(*const Finders) -> Handle,
    end: unsafe extern "C" fn(Handle),
    report_elf: unsafe extern "C" fn(Handle, *const c_char, *const c_char, c_int, u64, bool) -> Handle,
    report_end: unsafe extern "C" fn(Handle, Handle, Handle) -> c_int,
    attach_state: unsafe extern "C" fn(Handle, Handle, c_int, *const Accessors, *mut c_void) -> bool,
    getthread_frames: unsafe extern "C" fn(Handle, c_int, OnFrame, *mut c_void) -> c_int,
    state_registers: unsafe extern "C" fn(Handle, c_int, c_uint, *const u64) -> bool,
    state_pc: unsafe extern "C" fn(Handle, u64),
    frame_pc: unsafe extern "C" fn(Handle, *mut u64, *mut bool) -> bool,
    frame_reg: unsafe extern "C" fn(Handle, c_uint, *mut u64) -> c_int,
    errmsg: extern "C" fn(c_int) -> *const c_char,
    version: extern "C" fn(Handle) -> *const c_char,
}

/// What the callbacks work on, during one walk.
struct Walking<'a> {
    api: Api,
    target: &'a Target,
    registers: &'a Registers,
    walk: Walk,
    /// libdw knows which bits of a return address are for authentication.
    has_mask: bool,
}

pub(crate) struct Libdw {
    api: Api,
    session: Handle,
    /// libdw keeps this address from one walk to the next. It points to a [`Walking`] during each.
    walking: *mut *mut c_void,
}

impl Libdw {
    pub fn open() -> Result<Self, Failure> {
        let library = Library::open("libdw.so.1")?;
        let api = Api {
            begin: symbol!(library, "dwfl_begin"),
            end: symbol!(library, "dwfl_end"),
            report_elf: symbol!(library, "dwfl_report_elf"),
            report_end: symbol!(library, "dwfl_report_end"),
            attach_state: symbol!(library, "dwfl_attach_state"),
            getthread_frames: symbol!(library, "dwfl_getthread_frames"),
            state_registers: symbol!(library, "dwfl_thread_state_registers"),
            state_pc: symbol!(library, "dwfl_thread_state_register_pc"),
            frame_pc: symbol!(library, "dwfl_frame_pc"),
            frame_reg: symbol!(library, "dwfl_frame_reg"),
            errmsg: symbol!(library, "dwfl_errmsg"),
            version: symbol!(library, "dwfl_version"),
        };
        Ok(Self { api, session: null_mut(), walking: Box::into_raw(Box::new(null_mut())) })
    }

    fn last_error(&self) -> String {
        text((self.api.errmsg)(-1))
    }
}

/// A file that is gone once it is closed, however this process ends.
fn file_of(bytes: &[u8]) -> io::Result<File> {
    let mut file = File::from(memfd_create("framecheck", MFdFlags::MFD_CLOEXEC)?);
    file.write_all(bytes)?;
    Ok(file)
}

fn text(pointer: *const c_char) -> String {
    // SAFETY: libdw's messages and version are static strings.
    unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into()
}

impl Walker for Libdw {
    fn version(&self) -> String {
        text((self.api.version)(null_mut()))
    }

    fn arches(&self) -> &'static [Arch] {
        &Arch::ALL
    }

    fn load(&mut self, target: &Target) -> Result<(), Failure> {
        let api = self.api;
        // SAFETY: it is null or a session, and is replaced at once.
        unsafe { (api.end)(self.session) };
        // SAFETY: the callbacks are static.
        self.session = unsafe { (api.begin)(&raw const FINDERS) };
        for module in target.files.iter().map(|file| &file.module) {
            let (name, file) = (CString::new(&*module.name)?, file_of(&module.file)?.into_raw_fd());
            // SAFETY: libdw copies the name, and takes the descriptor over.
            let reported = unsafe {
                (api.report_elf)(self.session, name.as_ptr(), name.as_ptr(), file, module.bias, true)
            };
            if reported.is_null() {
                return Err(format!("libdw refuses {}: {}", module.name, self.last_error()).into());
            }
        }
        // SAFETY: the session is open.
        unsafe { (api.report_end)(self.session, null_mut(), null_mut()) };
        // SAFETY: the callbacks are static, and `walking` is never freed.
        let is_attached = unsafe {
            (api.attach_state)(self.session, null_mut(), ID, &raw const ACCESSORS, self.walking.cast())
        };
        if is_attached { Ok(()) } else { Err(self.last_error().into()) }
    }

    fn walk(&mut self, target: &Target, registers: &Registers) -> Result<Walk, Failure> {
        let mut walking =
            Walking { api: self.api, target, registers, walk: Walk::default(), has_mask: false };
        // SAFETY: it points to a box of our own.
        unsafe { *self.walking = (&raw mut walking).cast() };
        // SAFETY: the callbacks run only during this call, while `walking` lives.
        let status = unsafe { (self.api.getthread_frames)(self.session, ID, on_frame, self.walking.cast()) };
        let stopped = walking.walk.stopped.or_else(|| (status != 0).then(|| self.last_error()));
        let is_code = |pc| target.files.iter().any(|file| file.code.contains(&pc));
        let is_signed = |frame: &Frame| !is_code(frame.pc) && is_code(target.arch.strip(frame.pc));
        let is_misled = !walking.has_mask && walking.walk.frames.iter().any(is_signed);
        let unclaimed = is_misled.then_some("this release cannot be told which bits authenticate");
        Ok(Walk { stopped, unclaimed, ..walking.walk })
    }
}

/// The state behind a callback's argument.
fn walking<'a>(argument: *mut c_void) -> &'a mut Walking<'a> {
    // SAFETY: every callback is given `Libdw::walking`, during a walk, and none runs inside another.
    let state = unsafe { *argument.cast::<*mut Walking<'a>>() };
    // SAFETY: as above.
    unsafe { &mut *state }
}

extern "C" fn not_found() -> c_int {
    -1
}

extern "C" fn next_thread(_: Handle, argument: *mut c_void, thread: *mut *mut c_void) -> c_int {
    // SAFETY: libdw passes a place of its own, which is null ahead of the first thread.
    if unsafe { thread.replace(argument) }.is_null() { ID } else { 0 }
}

extern "C" fn memory_read(_: Handle, address: u64, result: *mut u64, argument: *mut c_void) -> bool {
    // SAFETY: libdw passes a place of its own.
    walking(argument).target.word(address).map(|word| unsafe { result.write(word) }).is_some()
}

extern "C" fn set_initial_registers(thread: Handle, argument: *mut c_void) -> bool {
    let Walking { api, target, registers, has_mask, .. } = walking(argument);
    let mask = !target.arch.strip(u64::MAX);
    // SAFETY: the thread is the one that libdw has just passed. A release that has no mask refuses it.
    *has_mask =
        target.arch == Arch::Aarch64 && unsafe { (api.state_registers)(thread, MASK, 1, &raw const mask) };
    // SAFETY: the thread is the one that libdw has just passed.
    unsafe { (api.state_pc)(thread, registers.pc) };
    // On x86_64 and arm the pc has the next number.
    let count = target.arch.registers();
    let values = Vec::from_iter(
        registers.general[..count].iter().copied().chain((count < 32).then_some(registers.pc)),
    );
    // SAFETY: as above, and the count is that of the values.
    unsafe { (api.state_registers)(thread, 0, values.len() as c_uint, values.as_ptr()) }
}

extern "C" fn on_frame(state: Handle, argument: *mut c_void) -> c_int {
    let (Walking { api, target, walk, .. }, mut frame) = (walking(argument), Frame { pc: 0, sp: 0 });
    // SAFETY: the frame is the one that libdw has just passed.
    let has_pc = unsafe { (api.frame_pc)(state, &raw mut frame.pc, null_mut()) };
    // SAFETY: as above.
    let has_sp = unsafe { (api.frame_reg)(state, target.arch.sp() as c_uint, &raw mut frame.sp) } == 0;
    c_int::from(!(has_pc && has_sp && walk.push(frame)))
}
