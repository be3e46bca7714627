//! `serve --metrics`: a health check and Prometheus's metrics, over HTTP.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use evenbeat_runtime::server::{Figures, Monitor};
use prometheus::{IntCounterVec, IntGaugeVec, Opts, Registry, TEXT_FORMAT, TextEncoder};

/// Requests that are answered at once. Later ones wait in the kernel's backlog.
const THREADS: usize = 4;
const REQUEST_BYTES: usize = 8 << 10;
const HEADERS: usize = 64;
/// The time for a whole request, and again for its answer.
const REQUEST_TIME: Duration = Duration::from_secs(2);
/// After an error that would otherwise come again at once.
const PAUSE: Duration = Duration::from_millis(100);
const PLAIN: &str = "text/plain; charset=utf-8";

pub struct Endpoint(TcpListener);

impl Endpoint {
    /// A port alone is on loopback.
    pub fn bind(address: &str) -> Result<Self> {
        let bound = match address.parse::<u16>() {
            Ok(port) => TcpListener::bind((Ipv4Addr::LOCALHOST, port)),
            Err(_) => TcpListener::bind(address),
        };
        bound.map(Self).with_context(|| format!("cannot listen for --metrics on {address}"))
    }

    /// Answers for good, and says where.
    pub fn start(self, monitor: &Monitor) -> Result<SocketAddr> {
        let listener = Arc::new(self.0);
        for _ in 0..THREADS {
            let (listener, monitor) = (Arc::clone(&listener), monitor.clone());
            super::spawn(move || {
                loop {
                    match listener.accept() {
                        Ok((socket, _)) => _ = answer(&socket, &monitor),
                        Err(_) => std::thread::sleep(PAUSE),
                    }
                }
            })?;
        }
        Ok(listener.local_addr()?)
    }
}

fn answer(mut socket: &TcpStream, monitor: &Monitor) -> io::Result<()> {
    let request = read_request(socket)?;
    let plain = |status, words: &str| (status, PLAIN, format!("{words}\n"));
    let request = request.as_ref().map(|(method, path)| (method.as_str(), path.split('?').next()));
    let (status, kind, body) = match request {
        Some(("GET" | "HEAD", Some("/metrics"))) => {
            ("200 OK", TEXT_FORMAT, encode(&monitor.figures()).map_err(io::Error::other)?)
        }
        Some(("GET" | "HEAD", Some("/health"))) => match monitor.figures().is_serving {
            true => plain("200 OK", "ok"),
            false => plain("503 Service Unavailable", "shutting down"),
        },
        Some(("GET" | "HEAD", _)) => plain("404 Not Found", "there are /health and /metrics"),
        Some(_) => plain("405 Method Not Allowed", "use GET"),
        None => plain("400 Bad Request", "that is no request of HTTP/1 within 8 KiB"),
    };
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {}\r\nAllow: GET, HEAD\r\n\
         Connection: close\r\n\r\n",
        body.len()
    );
    let body = if matches!(request, Some(("HEAD", _))) { "" } else { &body };
    socket.set_write_timeout(Some(REQUEST_TIME))?;
    socket.write_all((head + body).as_bytes())
}

/// Gives its method and path, unless it is malformed or too long.
fn read_request(mut socket: &TcpStream) -> io::Result<Option<(String, String)>> {
    let deadline = Instant::now() + REQUEST_TIME;
    let mut bytes = [0; REQUEST_BYTES];
    let mut len = 0;
    loop {
        // A time of zero is an error.
        socket.set_read_timeout(Some(deadline.saturating_duration_since(Instant::now())))?;
        let read = socket.read(&mut bytes[len..])?;
        len += read;
        let mut headers = [httparse::EMPTY_HEADER; HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        match request.parse(&bytes[..len]) {
            Ok(httparse::Status::Partial) if read > 0 && len < REQUEST_BYTES => {}
            Ok(httparse::Status::Complete(_)) => {
                return Ok(request.method.map(String::from).zip(request.path.map(String::from)));
            }
            _ => return Ok(None),
        }
    }
}

fn encode(figures: &Figures) -> prometheus::Result<String> {
    let registry = Registry::new_custom(Some("evenbeat".into()), None)?;
    let gauge = |name: &str, help: &str, value: u64| {
        let gauge = IntGaugeVec::new(Opts::new(name, help), &[])?;
        gauge.with_label_values::<&str>(&[]).set(value.cast_signed());
        registry.register(Box::new(gauge))
    };
    // Each value comes with one for each label.
    let counters = |name: &str, help: &str, labels: &[&str], values: &[(&[&str], u64)]| {
        let counters = IntCounterVec::new(Opts::new(name, help), labels)?;
        values.iter().for_each(|(labels, value)| counters.with_label_values(labels).inc_by(*value));
        registry.register(Box::new(counters))
    };
    let counter = |name, help, value| counters(name, help, &[], &[(&[], value)]);
    gauge(
        "serving",
        "1 while it takes new sessions, and 0 as it drains.",
        figures.is_serving.into(),
    )?;
    gauge("gpus", "GPUs that it offers.", figures.gpus)?;
    gauge("gpus_in_session", "GPUs of sessions that are running.", figures.gpus_in_session)?;
    gauge("sessions", "Sessions that are running.", figures.sessions)?;
    gauge("queue_length", "Clients that wait for GPUs.", figures.waiting)?;
    gauge("queue_places", "Clients that may wait.", figures.queue_places)?;
    counter("sessions_begun_total", "Sessions that have begun.", figures.begun)?;
    counters(
        "sessions_finished_total",
        "Sessions that have reached their end, or broken off.",
        &["outcome"],
        &[(&["ended"], figures.ended), (&["broken"], figures.broken)],
    )?;
    counters(
        "refusals_total",
        "Allowed clients that were turned away.",
        &["reason"],
        &[
            (&["busy"], figures.refused_busy),
            (&["terms"], figures.refused_terms),
            (&["failed"], figures.refused_failed),
        ],
    )?;
    counter("link_cuts_total", "Times that a session's link was cut.", figures.cuts)?;
    counter("link_resumptions_total", "Times that a cut link resumed.", figures.resumptions)?;
    counter("sent_bytes_total", "Bytes that sessions sent, with headers.", figures.sent_bytes)?;
    counter("damaged_datagrams_total", "Datagrams that failed to verify.", figures.damaged)?;
    TextEncoder::new().encode_to_string(&registry.gather())
}
