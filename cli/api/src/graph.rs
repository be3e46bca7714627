//! Graphs of work, which are described once and launched any number of times.

use std::sync::Arc;

use bytemuck::Pod;
use evenbeat_core::graph::{Body, GraphError, GraphId, Graphs, NodeId};
use evenbeat_guest::{self as guest, Note, Process};

use super::buffer::{keep, pack};
use super::{Arg, Buffer, Error, ErrorKind, Event, Gpu, Grid, Kernel, Stream, Window};

/// Nodes of [`Work`], and edges that say which must end before which begin. Its work may be on any
/// of a session's GPUs. The crate's first page has an example.
pub struct Graph {
    pub(super) gpu: Gpu,
    pub(super) id: GraphId,
}

/// A node of a [`Graph`]. It also names that node in the graph's instances.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Node(NodeId);

/// What a node does. It keeps the buffers and events that it names.
#[derive(Clone)]
pub struct Work {
    body: Body<guest::Work>,
    /// A GPU of the session that it belongs to.
    gpu: Option<Gpu>,
}

/// A copy of a [`Graph`] that is ready to launch, with [`Stream::replay`].
/// The server keeps its kernels, copies and fills, so a launch sends little more than a number.
///
/// Its launches run one after another. Neither a change nor dropping it touches those already made.
pub struct Instance {
    pub(super) gpu: Gpu,
    /// Until it is dropped.
    inner: Option<guest::Instance>,
}

impl Work {
    /// Nothing. It only joins edges.
    pub fn empty() -> Self {
        Self { body: Body::Empty, gpu: None }
    }

    /// A launch, as by [`Stream::launch`].
    pub fn kernel(kernel: &Kernel, Grid(grid): Grid, args: &[&dyn Arg]) -> Result<Self, Error> {
        let packed = pack(kernel, args)?;
        Self::of(&kernel.gpu, keep(args), |process| {
            process.launches().launch_work(&kernel.kernel, grid, &packed)
        })
    }

    /// A copy of one buffer to another of the same length, on any GPU.
    pub fn copy<T: Pod>(from: &Buffer<T>, to: &Buffer<T>) -> Result<Self, Error> {
        from.check(to.gpu(), to.len())?;
        Self::of(to.gpu(), keep(&[from, to]), |process| {
            process.copies().gpu_copy_work(to.region(), from.region())
        })
    }

    /// A copy of one box of values to another of the same size, on any GPU.
    pub fn copy_window<T: Pod>(from: &Window<'_, T>, to: &Window<'_, T>) -> Result<Self, Error> {
        to.buffer.gpu().check_session(from.buffer.gpu())?;
        Self::of(to.buffer.gpu(), keep(&[from.buffer, to.buffer]), |process| {
            process.copies().gpu_copy_work(to.region, from.region)
        })
    }

    /// A copy of `values`, as they are now, to a buffer of the same length.
    pub fn write<T: Pod>(buffer: &Buffer<T>, values: &[T]) -> Result<Self, Error> {
        buffer.check(buffer.gpu(), values.len())?;
        Self::of(buffer.gpu(), keep(&[buffer]), |process| {
            process.copies().upload_work(buffer.addr(), bytemuck::cast_slice(values))
        })
    }

    /// A copy of a whole buffer to a function, which runs as that of [`host`](Self::host) does.
    pub fn read<T: Pod>(
        buffer: &Buffer<T>,
        receive: impl Fn(Vec<T>) + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        let len = buffer.len();
        let receive = Arc::new(move |bytes: &[u8]| {
            let mut values = vec![T::zeroed(); len];
            bytemuck::cast_slice_mut(&mut values).copy_from_slice(bytes);
            receive(values);
        });
        Self::of(buffer.gpu(), keep(&[buffer]), |process| {
            process.copies().download_work(receive, buffer.region())
        })
    }

    /// Sets every byte of a buffer.
    pub fn fill<T: Pod>(buffer: &Buffer<T>, byte: u8) -> Result<Self, Error> {
        Self::of(buffer.gpu(), keep(&[buffer]), |process| {
            process.copies().fill_work(buffer.region(), [byte; 4])
        })
    }

    /// A function that runs on a thread of this process. It must not wait for the GPU.
    pub fn host(function: impl Fn() + Send + Sync + 'static) -> Self {
        Self { body: Body::Work(guest::Work::call(Arc::new(function))), gpu: None }
    }

    /// A whole graph, as it is when this is put in a node.
    pub fn child(graph: &Graph) -> Self {
        Self { body: Body::Child(graph.id), gpu: Some(graph.gpu.clone()) }
    }

    /// Moves an event here.
    pub fn record(event: &Event) -> Result<Self, Error> {
        Self::of(event.gpu(), event.keep(), |process| process.events().record_work(event.id()))
    }

    /// Waits for an event, where that is when the graph is launched.
    pub fn follow(event: &Event) -> Result<Self, Error> {
        Self::of(event.gpu(), event.keep(), |process| process.events().wait_work(event.id()))
    }

    /// Frees a buffer that came from [`Graph::allocate`].
    pub fn free<T: Pod>(buffer: &Buffer<T>) -> Result<Self, Error> {
        Self::of(buffer.gpu(), keep(&[buffer]), |process| {
            process.graph_memory().free_work(buffer.addr())
        })
    }

    fn of(
        gpu: &Gpu,
        kept: Note,
        make: impl FnOnce(&Process) -> Result<guest::Work, guest::Error>,
    ) -> Result<Self, Error> {
        let work = make(&gpu.process).map_err(Error::guest)?.with_note(kept);
        Ok(Self { body: Body::Work(work), gpu: Some(gpu.clone()) })
    }

    /// A copy, so that the last share in what it keeps is not dropped while the graphs are locked.
    fn body(&self, gpu: &Gpu) -> Result<Body<guest::Work>, Error> {
        self.gpu.as_ref().map_or(Ok(()), |own| gpu.check_session(own)).map(|()| self.body.clone())
    }
}

impl Gpu {
    /// Makes an empty graph.
    pub fn graph(&self) -> Result<Graph, Error> {
        Graph::new(self)
    }
}

impl Stream {
    /// Launches a graph. Each node runs on its own GPU, whichever this stream is on.
    pub fn replay(&self, instance: &mut Instance) -> Result<(), Error> {
        self.gpu.check_session(&instance.gpu)?;
        instance.with(|process, inner| process.replays().replay(self.id, inner))
    }

    /// Makes a graph of what `enqueue` puts in this stream, in place of running it. Another stream that
    /// [follows](Self::follow) one of its events is captured too, and must be followed in turn before
    /// `enqueue` returns. A wait, or a copy to or from the host, is an error.
    pub fn capture(&self, enqueue: impl FnOnce() -> Result<(), Error>) -> Result<Graph, Error> {
        self.gpu.process.captures().begin(self.id, false, None).map_err(Error::guest)?;
        let outcome = enqueue();
        let graph =
            self.gpu.process.captures().end(self.id).map(|id| Graph { gpu: self.gpu.clone(), id });
        outcome.and(graph.map_err(Error::guest))
    }
}

impl Graph {
    /// Adds a node that begins once some others have ended.
    pub fn add(&mut self, work: Work, after: &[Node]) -> Result<Node, Error> {
        let body = work.body(&self.gpu)?;
        let after = Vec::from_iter(after.iter().map(|node| node.0));
        self.with(|graphs| graphs.add(self.id, &after, body)).map(Node)
    }

    /// Adds a node that allocates a buffer on a GPU. The buffer holds nothing definite before that
    /// node has run, or after one of [`Work::free`].
    pub fn allocate<T: Pod>(
        &mut self,
        gpu: &Gpu,
        len: usize,
        after: &[Node],
    ) -> Result<(Node, Buffer<T>), Error> {
        let (buffer, work) = Buffer::in_graph(gpu, len)?;
        Ok((self.add(Work { body: Body::Work(work), gpu: Some(gpu.clone()) }, after)?, buffer))
    }

    /// Gives a node other work.
    pub fn set(&mut self, Node(node): Node, work: Work) -> Result<(), Error> {
        let body = work.body(&self.gpu)?;
        self.with(|graphs| {
            graphs
                .check_members(self.id, [node].into_iter())
                .and_then(|()| graphs.replace(node, body))
        })
        .map(drop)
    }

    /// Removes a node with its edges.
    pub fn remove(&mut self, Node(node): Node) -> Result<(), Error> {
        self.with(|graphs| {
            graphs.check_members(self.id, [node].into_iter()).and_then(|()| graphs.remove(node))
        })
        .map(drop)
    }

    /// Adds an edge. One that closes a cycle is found by [`instantiate`](Self::instantiate).
    pub fn connect(&mut self, first: Node, then: Node) -> Result<(), Error> {
        self.with(|graphs| graphs.connect(self.id, &[(first.0, then.0)]))
    }

    /// Removes an edge.
    pub fn disconnect(&mut self, first: Node, then: Node) -> Result<(), Error> {
        self.with(|graphs| graphs.disconnect(self.id, &[(first.0, then.0)]))
    }

    /// Its nodes, oldest first.
    pub fn nodes(&self) -> Vec<Node> {
        self.list(|graphs| graphs.nodes(self.id).map(Vec::from_iter))
    }

    /// The nodes that wait for none.
    pub fn roots(&self) -> Vec<Node> {
        self.list(|graphs| graphs.roots(self.id))
    }

    /// The nodes that none waits for.
    pub fn leaves(&self) -> Vec<Node> {
        self.list(|graphs| graphs.leaves(self.id))
    }

    /// Its edges, each from the node that runs first.
    pub fn edges(&self) -> Vec<(Node, Node)> {
        let edges = self.with(|graphs| graphs.edges(self.id)).unwrap_or_default();
        edges.into_iter().map(|(first, then)| (Node(first), Node(then))).collect()
    }

    /// A copy, and each node paired with its counterpart there.
    pub fn duplicate(&self) -> Result<(Self, Vec<(Node, Node)>), Error> {
        let copy =
            Self { id: self.with(|graphs| graphs.duplicate(self.id))?, gpu: self.gpu.clone() };
        let counterparts = self.nodes().into_iter().zip(copy.nodes()).collect();
        Ok((copy, counterparts))
    }

    /// A drawing of it, in the language of Graphviz.
    pub fn dot(&self) -> String {
        self.with(|graphs| graphs.dot(self.id, guest::Work::describe)).unwrap_or_default()
    }

    /// Makes it ready to launch. This does not wait for the GPU.
    pub fn instantiate(&self) -> Result<Instance, Error> {
        let inner = self.gpu.process.instances().instantiate(self.id).map_err(Error::guest)?;
        Ok(Instance { gpu: self.gpu.clone(), inner: Some(inner) })
    }

    pub(super) fn new(gpu: &Gpu) -> Result<Self, Error> {
        let id = gpu.process.graphs().create().map_err(|error| Error::guest(error.into()))?;
        Ok(Self { gpu: gpu.clone(), id })
    }

    fn with<T>(
        &self,
        act: impl FnOnce(&mut Graphs<guest::Work>) -> Result<T, GraphError>,
    ) -> Result<T, Error> {
        act(&mut self.gpu.process.graphs()).map_err(|error| Error::guest(error.into()))
    }

    fn list(
        &self,
        ask: impl FnOnce(&mut Graphs<guest::Work>) -> Result<Vec<NodeId>, GraphError>,
    ) -> Vec<Node> {
        self.with(ask).unwrap_or_default().into_iter().map(Node).collect()
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        drop(self.with(|graphs| graphs.destroy(self.id)));
        let _ = self.gpu.process.graph_memory().free_unused();
    }
}

impl Instance {
    /// Gives a node other work of the same kind. A child's graph must keep its shape.
    pub fn set(&mut self, Node(node): Node, work: Work) -> Result<(), Error> {
        match work.body(&self.gpu)? {
            Body::Work(work) => {
                self.with(|process, inner| process.instances().set_work(inner, node, work))
            }
            Body::Child(graph) => {
                self.with(|process, inner| process.instances().update_child(inner, node, graph))
            }
            Body::Empty => Err(Error::new(ErrorKind::Invalid, GraphError::WrongKind)),
        }
    }

    /// Switches a kernel, copy or fill on or off. One that is off still joins its edges.
    pub fn enable(&mut self, Node(node): Node, enabled: bool) -> Result<(), Error> {
        self.with(|process, inner| process.instances().set_enabled(inner, node, enabled))
    }

    /// Takes the work of every node from a graph that was built in the same shape and order, or
    /// changes nothing.
    pub fn update(&mut self, graph: &Graph) -> Result<(), Error> {
        self.gpu.check_session(&graph.gpu)?;
        self.with(|process, inner| process.instances().update(inner, graph.id))
    }

    /// Lets a launch allocate buffers that the one before did not free. Otherwise it is refused.
    #[must_use]
    pub fn free_on_relaunch(mut self) -> Self {
        self.inner.iter_mut().for_each(|inner| inner.frees_on_relaunch = true);
        self
    }

    pub(super) fn with(
        &mut self,
        act: impl FnOnce(&Process, &mut guest::Instance) -> Result<(), guest::Error>,
    ) -> Result<(), Error> {
        self.inner
            .as_mut()
            .map_or(Ok(()), |inner| act(&self.gpu.process, inner))
            .map_err(Error::guest)
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        let _ = self.inner.take().map(|inner| self.gpu.process.instances().destroy(inner));
    }
}
