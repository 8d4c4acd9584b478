//! The ways in which a policy can ask where a job would go, given the round's plans so far.

use std::borrow::Cow;

use crate::placement::Placer;
use crate::{Allocation, GpuId, Job, NoRoom, NodeId, Offer, Round, Slot};

impl<'a> Round<'a> {
    /// Finds unshared GPUs for a job, within its scope and its owner's limits.
    ///
    /// A job that one node could hold is never split, and gets the node with the fewest free GPUs
    /// that suffice. A larger one gets whole nodes, and the rest from the emptiest node left, in one
    /// rack if it can. On a node it gets the GPUs that are closest by NVLink and NUMA. Ties go to the
    /// lowest node and GPU. A frozen job gets the GPU it was frozen on.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// assert_eq!(round.place(narrow), Ok(vec![Slot { node: NodeId(1), gpus: vec![0, 1], cpus: 0 }]));
    /// # });
    /// ```
    pub fn place(&self, job: &Job) -> Result<Allocation, NoRoom> {
        self.place_on(job, |_| true)
    }

    /// Like [`place`](Self::place), on the nodes for which `open` is true.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// assert_eq!(round.place_on(narrow, |node| node == NodeId(0)), Err(NoRoom::Busy));
    /// # });
    /// ```
    pub fn place_on(&self, job: &Job, open: impl Fn(NodeId) -> bool) -> Result<Allocation, NoRoom> {
        Placer::new(self.cluster, self.occupancy, job).find(|_| true, open)
    }

    /// Like [`place`](Self::place), as if there were only the nodes for which `exists` is true. So a
    /// job that they could never hold gives [`NoRoom::OutOfService`].
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// assert_eq!(round.place_within(wide, |node| node == NodeId(1)), Err(NoRoom::OutOfService));
    /// # });
    /// ```
    pub fn place_within(
        &self,
        job: &Job,
        exists: impl Fn(NodeId) -> bool,
    ) -> Result<Allocation, NoRoom> {
        Placer::new(self.cluster, self.occupancy, job).find(exists, |_| true)
    }

    /// Like [`place`](Self::place), without the GPUs for which `avoided` is true.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// let allocation = round.place_avoiding(narrow, |gpu| gpu.index == 0).unwrap();
    /// assert_eq!(allocation[0].gpus, [1, 2]);
    /// # });
    /// ```
    pub fn place_avoiding(
        &self,
        job: &Job,
        avoided: impl Fn(GpuId) -> bool,
    ) -> Result<Allocation, NoRoom> {
        Placer::new(self.cluster, self.occupancy, job).avoiding(&avoided).find(|_| true, |_| true)
    }

    /// Like [`place_on`](Self::place_on), with a number of GPUs from an elastic job's
    /// [range](crate::Request::gpu_range). A number outside that is moved into it.
    ///
    /// ```
    /// # use hotberth_sdk::{testing::*, *};
    /// let mut bench = Bench::new(&[8]);
    /// let id = bench.submit(Request { max_gpus: Some(8), ..gpus(2) });
    /// bench.round(|round| {
    ///     let allocation = round.place_with(round.cluster().job(id).unwrap(), 3, |_| true);
    ///     assert_eq!(allocation.unwrap()[0].gpus, [0, 1, 2]);
    /// });
    /// ```
    pub fn place_with(
        &self,
        job: &Job,
        gpus: u32,
        open: impl Fn(NodeId) -> bool,
    ) -> Result<Allocation, NoRoom> {
        let (least, most) = job.request.gpu_range().into_inner();
        let placer = Placer::new(self.cluster, self.occupancy, job);
        placer.with_gpus(gpus.min(most).max(least)).find(|_| true, open)
    }

    /// Like [`place`](Self::place), with as many GPUs as are free and an elastic job can use.
    ///
    /// ```
    /// # use hotberth_sdk::{testing::*, *};
    /// let mut bench = Bench::new(&[8]);
    /// bench.run(gpus(3));
    /// let id = bench.submit(Request { max_gpus: Some(8), ..gpus(2) });
    /// bench.round(|round| {
    ///     let allocation = round.place_widest(round.cluster().job(id).unwrap());
    ///     assert_eq!(allocation.unwrap()[0].gpus.len(), 5);
    /// });
    /// ```
    pub fn place_widest(&self, job: &Job) -> Result<Allocation, NoRoom> {
        let (least, most) = job.request.gpu_range().into_inner();
        let free = self.cluster.scope(job).nodes.iter().map(|&node| self.free_gpus(node)).sum();
        let mut wider = (least + 1..=most.min(free)).rev();
        let found = wider.find_map(|gpus| self.place_with(job, gpus, |_| true).ok());
        found.map_or_else(|| self.place_with(job, least, |_| true), Ok)
    }

    /// The nodes of a job's scope that have GPUs of the kind and size it needs, if it needs any.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// assert_eq!(*round.usable_nodes(wide), [NodeId(0), NodeId(1)]);
    /// # });
    /// ```
    pub fn usable_nodes(&self, job: &Job) -> Cow<'a, [NodeId]> {
        let (placer, nodes) =
            (Placer::new(self.cluster, self.occupancy, job), &self.cluster.scope(job).nodes);
        match nodes.iter().all(|&node| placer.could_use(node)) {
            true => Cow::Borrowed(nodes),
            false => nodes.iter().copied().filter(|&node| placer.could_use(node)).collect(),
        }
    }

    /// Returns the resources that a node has for a job, for a policy that chooses nodes or cores
    /// itself.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// let nodes = round.usable_nodes(narrow);
    /// let emptiest = nodes.iter().max_by_key(|&&node| round.offer(narrow, node).free_gpus);
    /// assert_eq!(emptiest, Some(&NodeId(1)));
    /// # });
    /// ```
    #[inline]
    pub fn offer(&self, job: &Job, node: NodeId) -> Offer {
        Placer::new(self.cluster, self.occupancy, job).offer(node)
    }

    /// Whether a node has all of a job's RAM free. An [`offer`](Self::offer) allows for RAM only
    /// through its GPUs, so check this before choosing a node for a job that has none.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// assert!(round.has_memory_for(narrow, NodeId(1)));
    /// # });
    /// ```
    pub fn has_memory_for(&self, job: &Job, node: NodeId) -> bool {
        let slot = Slot { node, gpus: Vec::new(), cpus: 0 };
        Placer::new(self.cluster, self.occupancy, job)
            .has_memory_for(&slot, std::slice::from_ref(&slot))
    }

    /// Whether a GPU in a job's scope is ready and has the model and size that the job needs. It
    /// need not be free.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// assert!(round.is_usable(narrow, GpuId { node: NodeId(0), index: 3 }));
    /// # });
    /// ```
    pub fn is_usable(&self, job: &Job, gpu: GpuId) -> bool {
        Placer::new(self.cluster, self.occupancy, job).is_usable(gpu)
    }

    /// Builds a slot with the job's GPUs and any number of cores. The node's [`offer`](Self::offer)
    /// must be large enough.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// assert_eq!(round.slot(narrow, NodeId(1), 6), Slot { node: NodeId(1), gpus: vec![0, 1], cpus: 6 });
    /// # });
    /// ```
    pub fn slot(&self, job: &Job, node: NodeId, cpus: u32) -> Slot {
        Placer::new(self.cluster, self.occupancy, job).slot(node, job.request.gpus, cpus)
    }

    /// Whether starting a job would put its user or tenant over a limit.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// assert!(!round.is_over_limit(wide));
    /// # });
    /// ```
    pub fn is_over_limit(&self, job: &Job) -> bool {
        self.occupancy.over_limit(self.cluster, job, job.request.gpus)
    }

    /// Returns an allocation on a running partner's GPUs, if the host would let the waiting job
    /// share them.
    ///
    /// ```
    /// # use hotberth_sdk::*; testing::example(|round, [running, narrow, wide]| {
    /// assert_eq!(round.place_beside(narrow, running), None, "neither has consented");
    /// # });
    /// ```
    pub fn place_beside(&self, job: &Job, partner: &Job) -> Option<Allocation> {
        Placer::new(self.cluster, self.occupancy, job).beside(partner)
    }
}
