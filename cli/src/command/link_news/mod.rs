//! Tells the user what a session sends, and when that changes.
//!
//! `history` follows one link's rates and decides when a change is worth a line. An observer of the
//! wire knows all that is said here.

mod history;

use std::time::Duration;

use evenbeat_core::rate::{LOW_RATE, Rates, Spent};
use evenbeat_runtime::LinkStatus;
use evenbeat_runtime::client::{Session, Speed};
use tracing::{Level, debug};

pub use self::history::Carried;
use self::history::History;
use super::servers::Servers;
use super::speed::{
    both_ways, is_udp_blocked, lowering, shortfall, total, traffic, transport_name,
};

/// The least time between lines about slow links, of all links together.
const QUIET_TIME: Duration = Duration::from_secs(10);
/// Asking what has been spent takes a lock of the senders.
const SPENT_INTERVAL: Duration = Duration::from_secs(1);

pub struct LinkNews<'a> {
    session: &'a Session,
    speed: Speed,
    /// The parts of the session's first line, until that has been said.
    first_line: Vec<String>,
    /// The name of each and the advice if UDP does not reach it, unless the server is the session's own.
    servers: Vec<(String, Option<String>)>,
    is_own_gpu: bool,
    /// One for each link, once all have been heard from.
    links: Vec<History>,
    /// For their statuses, so that a poll allocates nothing.
    room: Vec<LinkStatus>,
    quiet_until: Duration,
    is_low: bool,
    /// When to ask again what has been spent, while there are bits left.
    next_spent: Option<Duration>,
}

impl<'a> LinkNews<'a> {
    /// What the session sends is added to `first_line`, which is said once that is known.
    pub fn new(
        session: &'a Session,
        speed: Speed,
        servers: Option<&Servers>,
        is_own_gpu: bool,
        first_line: Vec<String>,
    ) -> Self {
        let named = |servers: &Servers| {
            let advice = (0..servers.names.len()).map(|index| servers.udp_advice(index));
            servers.names.iter().cloned().zip(advice).collect()
        };
        let mut news = Self {
            session,
            speed,
            first_line,
            servers: servers.map(named).unwrap_or_default(),
            is_own_gpu,
            links: Vec::new(),
            room: Vec::new(),
            quiet_until: Duration::ZERO,
            is_low: false,
            next_spent: (session.params().leak_bits > 0).then_some(Duration::ZERO),
        };
        if !session.params().mode.pads_wire() {
            news.say_first_line();
        }
        news
    }

    /// Whether it should be polled often: to speak before the program does, or to log every change.
    pub fn is_eager(&self) -> bool {
        self.session.params().mode.pads_wire()
            && (self.links.is_empty() || tracing::enabled!(Level::DEBUG))
    }

    /// Changes are news only while the user `is_waiting` for the program.
    pub fn poll(&mut self, is_waiting: bool) {
        if !self.session.params().mode.pads_wire() {
            return;
        }
        let mut links = std::mem::take(&mut self.room);
        links.extend(self.session.links().flatten());
        if links.len() == self.session.links().len() {
            self.note(&links, is_waiting);
        }
        links.clear();
        self.room = links;
    }

    /// What each link has carried so far, once all have been heard from.
    pub fn carried(&self) -> Vec<Carried> {
        self.links.iter().map(History::carried).collect()
    }

    /// Says how many datagrams failed to verify, if any did.
    pub fn conclude(&mut self) {
        // A session may end before its links are heard from.
        self.say_first_line();
        let links = self.session.links().flatten();
        match links.map(|status| status.damaged).sum::<u64>() {
            0 => {}
            1 => say!("warning: 1 datagram failed to verify, and was taken as lost"),
            count => say!("warning: {count} datagrams failed to verify, and were taken as lost"),
        }
    }

    fn say_first_line(&mut self) {
        if !self.first_line.is_empty() {
            say!("{}", std::mem::take(&mut self.first_line).join("; "));
        }
    }

    fn note(&mut self, links: &[LinkStatus], is_waiting: bool) {
        let now = self.session.elapsed();
        let is_first = self.links.is_empty();
        if is_first {
            self.announce(links);
            self.links = links.iter().map(|&status| History::new(status)).collect();
        }
        for (index, &status) in links.iter().enumerate() {
            if self.links[index].note(now, status) || is_first {
                let Rates { up, down } = history::sending(&status);
                let seconds = now.as_secs_f64();
                debug!(
                    "at {seconds:.3} s link {index} runs at {} b/s up and {} b/s down",
                    up.0, down.0
                );
            }
            if is_waiting
                && now >= self.quiet_until
                && let Some(news) = self.links[index].take_news(now)
            {
                say!("{} {news}", self.link_name(index));
                self.quiet_until = now + QUIET_TIME;
            }
        }
        if is_waiting {
            self.tell_of_bits(now, links);
        }
    }

    fn announce(&mut self, links: &[LinkStatus]) {
        let for_all = |rates| total(links.iter().map(|_| rates));
        let asked = for_all(self.session.asked_ceiling());
        if let Some(words) = lowering(self.speed, asked, for_all(self.session.params().ceiling())) {
            say!("warning: {words}");
        }
        let mut transports: Vec<_> = links.iter().map(|it| transport_name(it.transport)).collect();
        transports.sort_unstable();
        transports.dedup();
        let transports = transports.join(" and ");
        let ceiling = total(links.iter().map(|status| status.ceiling));
        let cost = traffic(ceiling, self.is_own_gpu);
        self.first_line.push(format!("it sends {} over {transports}, {cost}", both_ways(ceiling)));
        self.say_first_line();
        for (index, status) in links.iter().enumerate() {
            if let Some(short) = shortfall(status.rates, status.ceiling) {
                say!("{} carries {short}; the job starts at that", self.link_name(index));
            }
            if let Some((name, Some(advice))) = self.servers.get(index)
                && is_udp_blocked(status.transport, status.ceiling)
            {
                say!("UDP does not reach {name}, and {advice}");
            }
        }
    }

    fn tell_of_bits(&mut self, now: Duration, links: &[LinkStatus]) {
        let is_low = links[0].is_low;
        let has_changed = std::mem::replace(&mut self.is_low, is_low) != is_low;
        if has_changed {
            let verb = if is_low { "lowers" } else { "raises" };
            say!(
                "--leak-bits {verb} the rate to {}",
                both_ways(total(links.iter().map(history::sending)))
            );
        }
        if self.next_spent.is_some_and(|next| has_changed || now >= next) {
            let Spent { changes, allowed, low_for_good, .. } = self.session.spent();
            self.next_spent = (changes < allowed).then_some(now + SPENT_INTERVAL);
            if changes == allowed {
                let rate = if low_for_good { format!("at {LOW_RATE}") } else { "full".into() };
                say!("--leak-bits has no bits left, so the rate stays {rate} to the end");
            }
        }
    }

    fn link_name(&self, index: usize) -> String {
        match &self.servers[..] {
            [] | [_] => "the link".into(),
            servers => format!("the link to {}", servers[index].0),
        }
    }
}
