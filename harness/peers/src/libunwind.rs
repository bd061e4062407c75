//! nongnu libunwind for x86_64, on saved stops. The types are those of its headers, 1.6.2.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_void};

use framecheck_recording::{Arch, Frame, Registers};

use crate::library::{Library, symbol};
use crate::target::{Loaded, Target};
use crate::{Failure, Walk, Walker};

type Handle = *mut c_void;
/// `unw_cursor_t`.
type Cursor = [u64; 127];

pub(crate) const PACKAGE: &str = "libunwind8";
const RIP: c_int = 16;
const RSP: c_int = 7;
const UNW_EBADREG: c_int = 3;
const UNW_EINVAL: c_int = 8;
const UNW_ENOINFO: c_int = 10;
const UNW_CACHE_GLOBAL: c_int = 1;
const UNW_INFO_FORMAT_REMOTE_TABLE: i32 = 2;
/// The table of an `.eh_frame_hdr` starts this far into it.
const TABLE: u64 = 12;

/// `unw_dyn_info_t`, with a remote table in its union.
#[repr(C)]
#[derive(Default)]
pub(crate) struct DynamicInfo {
    links: [usize; 2],
    start_ip: u64,
    end_ip: u64,
    gp: u64,
    format: i32,
    pad: i32,
    load_offset: u64,
    name: u64,
    segbase: u64,
    table_len: u64,
    table_data: u64,
    rest_of_union: [u64; 2],
}

impl DynamicInfo {
    pub fn of(file: &Loaded) -> Option<Self> {
        let [(address, index), _] = file.tables()?;
        Some(Self {
            start_ip: file.code.start,
            end_ip: file.code.end,
            format: UNW_INFO_FORMAT_REMOTE_TABLE,
            segbase: address,
            table_len: (index.len() as u64).checked_sub(TABLE)? / 8,
            table_data: address + TABLE,
            ..Self::default()
        })
    }
}

/// `unw_accessors_t`, with room for the fields of later releases.
#[repr(C)]
struct Accessors {
    find_proc_info: extern "C" fn(Handle, u64, Handle, c_int, Handle) -> c_int,
    put_unwind_info: extern "C" fn() -> c_int,
    get_dyn_info_list_addr: extern "C" fn() -> c_int,
    access_mem: extern "C" fn(Handle, u64, *mut u64, c_int, Handle) -> c_int,
    access_reg: extern "C" fn(Handle, c_int, *mut u64, c_int, Handle) -> c_int,
    access_fpreg: extern "C" fn() -> c_int,
    resume: extern "C" fn() -> c_int,
    optional: [usize; 8],
}

static ACCESSORS: Accessors = Accessors {
    find_proc_info,
    put_unwind_info: nothing,
    get_dyn_info_list_addr: nothing,
    access_mem,
    access_reg,
    access_fpreg: nothing,
    resume: nothing,
    optional: [0; 8],
};

type Search = unsafe extern "C" fn(Handle, u64, *mut DynamicInfo, Handle, c_int, Handle) -> c_int;

/// What the accessors work on.
struct Walking<'a> {
    search: Search,
    target: &'a Target,
    registers: &'a Registers,
}

pub(crate) struct Remote {
    library: Library,
    space: Handle,
    search: Search,
    flush_cache: unsafe extern "C" fn(Handle, u64, u64),
    init_remote: unsafe extern "C" fn(*mut Cursor, Handle, Handle) -> c_int,
    get_reg: unsafe extern "C" fn(*mut Cursor, c_int, *mut u64) -> c_int,
    step: unsafe extern "C" fn(*mut Cursor) -> c_int,
    strerror: extern "C" fn(c_int) -> *const c_char,
}

impl Remote {
    pub fn open() -> Result<Self, Failure> {
        let library = Library::open("libunwind-x86_64.so.8")?;
        let create: unsafe extern "C" fn(*const Accessors, c_int) -> Handle =
            symbol!(library, "_Ux86_64_create_addr_space");
        let set_policy: unsafe extern "C" fn(Handle, c_int) -> c_int =
            symbol!(library, "_Ux86_64_set_caching_policy");
        // SAFETY: it copies the accessors.
        let space = unsafe { create(&raw const ACCESSORS, 0) };
        // SAFETY: the address space has just been made.
        unsafe { set_policy(space, UNW_CACHE_GLOBAL) };
        Ok(Self {
            space,
            search: symbol!(library, "_Ux86_64_dwarf_search_unwind_table"),
            flush_cache: symbol!(library, "_Ux86_64_flush_cache"),
            init_remote: symbol!(library, "_Ux86_64_init_remote"),
            get_reg: symbol!(library, "_Ux86_64_get_reg"),
            step: symbol!(library, "_Ux86_64_step"),
            strerror: symbol!(library, "_Ux86_64_strerror"),
            library,
        })
    }
}

impl Walker for Remote {
    fn version(&self) -> String {
        self.library.version(PACKAGE)
    }

    fn arches(&self) -> &'static [Arch] {
        &[Arch::X86_64]
    }

    fn load(&mut self, _: &Target) -> Result<(), Failure> {
        // SAFETY: the address space is never destroyed.
        unsafe { (self.flush_cache)(self.space, 0, 0) };
        Ok(())
    }

    fn walk(&mut self, target: &Target, registers: &Registers) -> Result<Walk, Failure> {
        let (mut walking, mut cursor) = (Walking { search: self.search, target, registers }, [0; 127]);
        // SAFETY: the cursor is used only here, while `walking` lives.
        let mut status =
            unsafe { (self.init_remote)(&raw mut cursor, self.space, (&raw mut walking).cast()) };
        let mut walk = Walk::default();
        while status >= 0 {
            let [pc, sp] = [RIP, RSP].map(|register| {
                let mut value = 0;
                // SAFETY: the cursor is initialised.
                unsafe { (self.get_reg)(&raw mut cursor, register, &raw mut value) };
                value
            });
            // SAFETY: as above.
            status = if walk.push(Frame { pc, sp }) { unsafe { (self.step)(&raw mut cursor) } } else { 0 };
            if status == 0 {
                return Ok(walk);
            }
        }
        // SAFETY: its messages are static strings.
        let why = unsafe { CStr::from_ptr((self.strerror)(status)) };
        Ok(Walk { stopped: Some(why.to_string_lossy().into()), ..walk })
    }
}

fn walking<'a>(argument: Handle) -> &'a Walking<'a> {
    // SAFETY: accessors get the argument of `unw_init_remote`, and only during that walk.
    unsafe { &*argument.cast() }
}

extern "C" fn nothing() -> c_int {
    -UNW_ENOINFO
}

extern "C" fn find_proc_info(
    space: Handle,
    pc: u64,
    found: Handle,
    needs_rules: c_int,
    argument: Handle,
) -> c_int {
    let Walking { search, target, .. } = walking(argument);
    let info = target.files.iter().find(|file| file.code.contains(&pc)).and_then(DynamicInfo::of);
    // SAFETY: all but the table's description is what libunwind has just passed.
    info.map_or(-UNW_ENOINFO, |mut info| unsafe {
        search(space, pc, &raw mut info, found, needs_rules, argument)
    })
}

/// Gives `value` to libunwind, or else `error`.
fn give(value: Option<u64>, result: *mut u64, error: c_int) -> c_int {
    // SAFETY: libunwind passes a place of its own.
    value.map(|value| unsafe { result.write(value) }).map_or(-error, |()| 0)
}

extern "C" fn access_mem(
    _: Handle,
    address: u64,
    result: *mut u64,
    writes: c_int,
    argument: Handle,
) -> c_int {
    give(walking(argument).target.word(address).filter(|_| writes == 0), result, UNW_EINVAL)
}

extern "C" fn access_reg(
    _: Handle,
    number: c_int,
    result: *mut u64,
    writes: c_int,
    argument: Handle,
) -> c_int {
    let registers = walking(argument).registers;
    let general = usize::try_from(number).ok().and_then(|number| registers.general[..16].get(number));
    give(
        general.or((number == RIP).then_some(&registers.pc)).copied().filter(|_| writes == 0),
        result,
        UNW_EBADREG,
    )
}
