//! Joins one server's link to its GPUs and to the client, and replaces its workers when the client asks.

use std::time::Duration;

use evenbeat_core::client::Client;
use evenbeat_core::device::Direction;
use evenbeat_core::params::{Flow, SessionParams};
use evenbeat_core::record::Header;
use evenbeat_core::restart::{Generation, GenerationBarrier};

use crate::node::SimNode;
use crate::records::Records;

/// How long a server takes to replace its workers.
const RESTART_TIME: Duration = Duration::from_millis(15);

/// What the server's flows up have named, and when the workers for that will have started.
pub(crate) struct Supervisor {
    barrier: GenerationBarrier,
    connections: usize,
    pub(crate) restarts: Option<(Duration, Generation)>,
}

/// Both ends of one server's channels, at one moment.
pub(crate) struct Ends<'a> {
    pub(crate) now: Duration,
    pub(crate) client: &'a mut Client,
    pub(crate) nodes: &'a mut [SimNode],
    pub(crate) supervisor: &'a mut Supervisor,
}

impl Supervisor {
    pub(crate) fn new(params: &SessionParams) -> Self {
        let connections = params.connections().count();
        let barrier = GenerationBarrier::new(usize::from(params.gpus) * connections);
        Self { barrier, connections, restarts: None }
    }
}

impl Records for Ends<'_> {
    fn has_content(&mut self, gpu: u8, flow: &Flow) -> bool {
        self.nodes[usize::from(gpu)].has_content(flow, self.client)
    }

    fn take(&mut self, gpu: u8, flow: &Flow, record: &mut [u8]) -> Header {
        let node = &mut self.nodes[usize::from(gpu)];
        match flow.direction {
            Direction::Up => node.take_up(flow, self.client, record),
            Direction::Down => node.take_down(flow, record),
        }
    }

    fn put(&mut self, gpu: u8, flow: &Flow, header: &Header, record: Vec<u8>) {
        let node = &mut self.nodes[usize::from(gpu)];
        if flow.direction == Direction::Down {
            return node.put_down(flow, header, record, self.client);
        }
        node.put_up(flow, header, record, self.now);
        let Supervisor { barrier, connections, restarts } = self.supervisor;
        let index = usize::from(gpu) * *connections + flow.connection.wire_index();
        if header.is_cover()
            && let Some(next) = barrier.on_named(index, header.generation)
        {
            *restarts = Some((self.now + RESTART_TIME, next));
        }
    }

    fn on_packet_down(&mut self, now: Duration) {
        self.client.advance();
        self.client.poll(now);
    }
}
