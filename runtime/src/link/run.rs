//! Starts the threads of a link, and starts them again each time that it resumes.

use std::io;
use std::net::Shutdown;
use std::sync::{Arc, mpsc};
use std::thread;

use evenbeat_core::failure::Failure;
use evenbeat_core::link::{FlowFault, LinkError, Outage, Recovery};

use super::connection::ConnectionEnd;
use super::endpoints::{Sink, Source};
use super::handle::Link;
use super::traffic::{SharedFeedback, receive, send};
use crate::cores::{Pin, Role};

impl Link {
    /// Runs until the session ends. `on_break` is told at once of any failure that closes the link.
    /// After a cut, `recover` must [resume](ConnectionEnd::resume) every connection. This thread moves
    /// to the clock's cores forever.
    pub(crate) fn run(
        &self,
        mut connections: Vec<ConnectionEnd>,
        mut endpoints: Vec<(impl Source, impl Sink)>,
        on_break: impl Fn(&Failure) + Sync,
        mut recover: impl FnMut(Outage, &mut [ConnectionEnd]) -> Result<Recovery, Failure>,
    ) -> Result<(), Failure> {
        let _pin = Pin::new(self.placement, Role::Link);
        loop {
            self.run_connections(&mut connections, &mut endpoints, &on_break);
            let all_received = connections.iter().all(|end| end.receiver.has_received());
            let closed = self.state.lock().on_closed(self.uptime(), all_received);
            let Some(outage) = closed.inspect_err(&on_break)? else { return Ok(()) };
            match recover(outage, &mut connections).inspect_err(&on_break)? {
                Recovery::Resumed => {}
                Recovery::Ended => return Ok(()),
            }
        }
    }

    /// Runs one set of connections, with a thread to send on each and one to receive.
    fn run_connections(
        &self,
        connections: &mut [ConnectionEnd],
        endpoints: &mut [(impl Source, impl Sink)],
        on_break: &(impl Fn(&Failure) + Sync),
    ) {
        self.connect(connections.iter().map(|end| Arc::clone(&end.socket)).collect());
        let on_fault = &|fault| self.react(|state| state.on_fault(fault)).iter().for_each(on_break);
        let feedback: Vec<_> =
            connections.iter().map(|end| SharedFeedback::new(end.receiver.feedback())).collect();
        thread::scope(|scope| {
            // Nothing is sent on these channels. Each closes when the threads that hold it have ended.
            let (sending, senders) = mpsc::channel::<()>();
            let (receiving, receivers) = mpsc::channel::<()>();
            let parts = connections.iter_mut().zip(endpoints).zip(&feedback);
            for (index, ((end, (source, sink)), feedback)) in parts.enumerate() {
                let sending = sending.clone();
                let receiving = receiving.clone();
                let socket = &*end.socket;
                let sender = &mut end.sender;
                let receiver = &mut end.receiver;
                let run_sender = move || {
                    send(self, socket, sender, source, feedback, index).unwrap_or_else(on_fault);
                    let _ = socket.shutdown(Shutdown::Write);
                    drop(sending);
                };
                let run_receiver = move || {
                    if let Err(fault) = receive(self, socket, receiver, sink, feedback, on_break) {
                        on_fault(fault);
                        // The other end must not block before it has sent its last records.
                        let _ = io::copy(&mut { socket }, &mut io::sink());
                    }
                    drop(receiving);
                };
                let started = thread::Builder::new()
                    .spawn_scoped(scope, run_sender)
                    .and(thread::Builder::new().spawn_scoped(scope, run_receiver));
                if let Err(error) = started {
                    on_fault(FlowFault::Break(LinkError::NoThread(error.to_string()).into()));
                }
            }
            drop((sending, receiving));
            let _ = senders.recv();
            let linger = self.state.lock().linger();
            let _ = receivers.recv_timeout(linger);
            self.close();
        });
    }
}
