//! Stamps a priority on every packet that leaves a cgroup. HTB takes it for the id of a class.
//!
//! No filter of `tc` can tell version 2 cgroups apart, so this takes a BPF program of four instructions.
//! It covers sockets that are already open, and overrides what the job sets on them.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use nix::libc;

use crate::node::cgroup::Cgroup;

// From the kernel's `linux/bpf.h`.
const PROG_LOAD: libc::c_int = 5;
const PROG_ATTACH: libc::c_int = 8;
const PROG_DETACH: libc::c_int = 9;
const PROG_TYPE_CGROUP_SKB: u32 = 8;
const CGROUP_INET_EGRESS: u32 = 1;
/// The offset of `priority` in `struct __sk_buff`.
const PRIORITY: i16 = 32;
const MOVE_CONSTANT: u8 = 0xb7;
const STORE_WORD: u8 = 0x63;
const EXIT: u8 = 0x95;

#[repr(C)]
struct Instruction {
    code: u8,
    registers: u8,
    offset: i16,
    constant: u32,
}

/// The start of `union bpf_attr` for loading. The kernel takes the rest as zero.
#[repr(C)]
struct Loading {
    kind: u32,
    count: u32,
    instructions: u64,
    licence: u64,
}

/// The same for attaching and detaching. With no flags, a program replaces the one before.
#[repr(C)]
struct Attachment {
    cgroup: i32,
    program: i32,
    hook: u32,
}

pub fn load(priority: u32) -> io::Result<OwnedFd> {
    let step = |code, to: u8, from: u8, offset, constant| {
        let registers =
            if cfg!(target_endian = "little") { from << 4 | to } else { to << 4 | from };
        Instruction { code, registers, offset, constant }
    };
    // Register 1 points to the packet, and 1 in register 0 lets it pass.
    let program = [
        step(MOVE_CONSTANT, 2, 0, 0, priority),
        step(STORE_WORD, 1, 2, PRIORITY, 0),
        step(MOVE_CONSTANT, 0, 0, 0, 1),
        step(EXIT, 0, 0, 0, 0),
    ];
    let loading = Loading {
        kind: PROG_TYPE_CGROUP_SKB,
        count: program.len() as u32,
        instructions: program.as_ptr() as u64,
        licence: c"MIT OR Apache-2.0".as_ptr() as u64,
    };
    let descriptor = bpf(PROG_LOAD, &loading)?;
    #[allow(unsafe_code, reason = "takes a descriptor from the kernel")]
    // SAFETY: loading returns a new descriptor, which nothing else owns.
    Ok(unsafe { OwnedFd::from_raw_fd(descriptor) })
}

pub fn attach(cgroup: &Cgroup, priority: u32) -> io::Result<()> {
    change(PROG_ATTACH, cgroup, load(priority)?.as_raw_fd())
}

pub fn detach(cgroup: &Cgroup) -> io::Result<()> {
    change(PROG_DETACH, cgroup, 0)
}

fn change(command: libc::c_int, cgroup: &Cgroup, program: i32) -> io::Result<()> {
    let directory = File::open(&cgroup.0)?;
    bpf(command, &Attachment { cgroup: directory.as_raw_fd(), program, hook: CGROUP_INET_EGRESS })
        .map(drop)
}

fn bpf<T>(command: libc::c_int, attributes: &T) -> io::Result<i32> {
    #[allow(unsafe_code, reason = "a system call that no dependency wraps")]
    // SAFETY: with these commands the kernel only reads, and checks every address that it is given.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, attributes, size_of::<T>()) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) }
}
