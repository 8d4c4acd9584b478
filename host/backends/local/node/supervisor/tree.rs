//! A job's living processes at one moment, and which of them read from which.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::pipes::PipeEnd;
use crate::backends::local::node::processes::own_descendants;

pub struct Tree {
    parents: BTreeMap<u32, u32>,
    /// Read only when they are needed, since a job may have thousands of open files.
    pipe_ends: OnceCell<Vec<PipeEnd>>,
}

impl Tree {
    pub fn read() -> Self {
        let living = own_descendants().into_iter().filter(|process| !process.exited);
        let parents = living.map(|process| (process.pid, process.parent)).collect();
        Self { parents, pipe_ends: OnceCell::new() }
    }

    pub fn contains(&self, pid: u32) -> bool {
        self.parents.contains_key(&pid)
    }

    pub fn children(&self, parent: u32) -> impl Iterator<Item = u32> {
        self.parents.iter().filter(move |&(_, &own)| own == parent).map(|(&pid, _)| pid)
    }

    pub fn descendants(&self, root: u32) -> impl Iterator<Item = u32> {
        self.parents.keys().copied().filter(move |&pid| pid != root && self.is_within(pid, root))
    }

    /// The ends through which a process and its descendants read from outside themselves. A pipe
    /// among them, such as a data loader's, counts only if it is the process's standard input.
    pub fn inputs(&self, root: u32) -> Vec<&PipeEnd> {
        let own = self.pipe_ends().iter().filter(|end| self.is_within(end.pid, root));
        let (writing, reading): (Vec<_>, Vec<_>) = own.partition(|end| end.writes);
        let internal: BTreeSet<_> = writing.iter().map(|end| end.pipe).collect();
        let is_input = |end: &&PipeEnd| {
            !internal.contains(&end.pipe) || (end.pid == root && end.is_standard_input())
        };
        reading.into_iter().filter(is_input).collect()
    }

    /// The processes that can write to the inputs of `root`. Each is replaced by its highest
    /// ancestor that is not one of `root` too, since that is where the signals for it begin.
    pub fn upstream(&self, root: u32) -> BTreeSet<u32> {
        let inputs: BTreeSet<_> = self.inputs(root).iter().map(|end| end.pipe).collect();
        let writers =
            self.pipe_ends().iter().filter(|end| end.writes && inputs.contains(&end.pipe));
        let highest = |writer| {
            let apart = self.lineage(writer).take_while(|&pid| !self.is_within(root, pid));
            apart.last().unwrap_or(writer)
        };
        writers.filter(|end| end.pid != root).map(|end| highest(end.pid)).collect()
    }

    /// Whether `reader` reads from `writer`, directly or through others.
    pub fn is_downstream(&self, reader: u32, writer: u32) -> bool {
        let (mut seen, mut pending) = (BTreeSet::new(), vec![reader]);
        while !seen.contains(&writer)
            && let Some(next) = pending.pop()
        {
            pending.extend(self.upstream(next).into_iter().filter(|&pid| seen.insert(pid)));
        }
        seen.contains(&writer)
    }

    /// Leaves out the pipes that the supervisor has too, such as the job's own input, which all its
    /// processes inherit and none of them writes.
    fn pipe_ends(&self) -> &[PipeEnd] {
        self.pipe_ends.get_or_init(|| {
            let own = BTreeSet::from_iter(PipeEnd::all_of(std::process::id()).map(|end| end.pipe));
            let ends = self.parents.keys().copied().flat_map(PipeEnd::all_of);
            ends.filter(|end| !own.contains(&end.pipe)).collect()
        })
    }

    /// A process, then its parent, and so on within the job.
    fn lineage(&self, pid: u32) -> impl Iterator<Item = u32> {
        std::iter::successors(Some(pid), |pid| self.parents.get(pid).copied())
            .take_while(|&pid| self.contains(pid))
    }

    fn is_within(&self, pid: u32, root: u32) -> bool {
        self.lineage(pid).any(|ancestor| ancestor == root)
    }
}

pub fn signal_all(signal: Signal) {
    let mut processes = own_descendants();
    // A shell that woke first would find its command stopped, and put it in the background.
    if signal == Signal::SIGCONT {
        processes.reverse();
    }
    processes.iter().for_each(|process| _ = kill(Pid::from_raw(process.pid as i32), signal));
}
