//! Starts the threads of a link, and starts them again each time that it resumes.

use std::io;
use std::net::Shutdown;
use std::sync::{Arc, mpsc};
use std::thread;

use evenbeat_core::failure::Failure;
use evenbeat_core::link::{LinkError, Outage, PathFault, Recovery};

use super::handle::Link;
use super::path_end::{PathEnd, PathSink, PathSource};
use super::traffic::Traffic;
use crate::cores::{Pin, Role};

impl Link {
    /// Runs until the session ends. `on_break` is told at once of any failure that closes the link.
    /// After a cut, `recover` must [resume](PathEnd::resume) every path. This thread moves to the
    /// clock's cores forever.
    pub(crate) fn run(
        &self,
        mut paths: Vec<PathEnd>,
        mut endpoints: Vec<(impl PathSource, impl PathSink)>,
        on_break: impl Fn(&Failure) + Sync,
        mut recover: impl FnMut(Outage, &mut [PathEnd]) -> Result<Recovery, Failure>,
    ) -> Result<(), Failure> {
        let _pin = Pin::new(self.placement, Role::Link);
        loop {
            self.run_connections(&mut paths, &mut endpoints, &on_break);
            let all_carried = paths.iter().all(|end| end.sender.has_got_through());
            let closed = self.state.lock().on_closed(self.uptime(), all_carried);
            let Some(outage) = closed.inspect_err(&on_break)? else { return Ok(()) };
            match recover(outage, &mut paths).inspect_err(&on_break)? {
                Recovery::Resumed => {}
                Recovery::Ended => return Ok(()),
            }
        }
    }

    /// Runs one set of connections, with a thread to send on each path and one to receive.
    fn run_connections(
        &self,
        paths: &mut [PathEnd],
        endpoints: &mut [(impl PathSource, impl PathSink)],
        on_break: &(impl Fn(&Failure) + Sync),
    ) {
        self.connect(paths.iter().map(|end| Arc::clone(&end.sockets.tcp)).collect());
        let on_fault = &|fault| self.react(|state| state.on_fault(fault)).iter().for_each(on_break);
        let (traffic, ends): (Vec<_>, Vec<_>) = (paths.iter_mut().zip(&self.paths))
            .map(|(PathEnd { sockets, sender, receiver }, status)| {
                (
                    Traffic { link: self, sockets, status, feedback: Default::default() },
                    (sender, receiver),
                )
            })
            .unzip();
        thread::scope(|scope| {
            // Nothing is sent on these channels. Each closes when the threads that hold it have ended.
            let (sending, senders) = mpsc::channel::<()>();
            let (receiving, receivers) = mpsc::channel::<()>();
            for ((traffic, (sender, receiver)), (source, sink)) in
                traffic.iter().zip(ends).zip(endpoints)
            {
                let sending = sending.clone();
                let receiving = receiving.clone();
                let socket = &*traffic.sockets.tcp;
                let run_sender = move || {
                    traffic.send(sender, source, on_fault).unwrap_or_else(on_fault);
                    let _ = socket.shutdown(Shutdown::Write);
                    drop(sending);
                };
                let run_receiver = move || {
                    match traffic.receive(receiver, sink) {
                        Ok(failure) => failure.iter().for_each(on_break),
                        Err(fault) => {
                            on_fault(fault);
                            // The other end must not block before it has sent its last packet.
                            let _ = io::copy(&mut { socket }, &mut io::sink());
                        }
                    }
                    drop(receiving);
                };
                let started = thread::Builder::new()
                    .spawn_scoped(scope, run_sender)
                    .and(thread::Builder::new().spawn_scoped(scope, run_receiver));
                if let Err(error) = started {
                    on_fault(PathFault::Break(LinkError::NoThread(error.to_string()).into()));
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
