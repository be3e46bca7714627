//! What a server or a relay does about more connections than it has room for.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fmt::Display;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};

use tracing::warn;

/// So many connections are named in the log in each period. The rest are counted.
const LINES: usize = 10;
const PERIOD: Duration = Duration::from_secs(10);

/// Chooses which connections to close, by their indices and oldest first. Each is given as its address,
/// and whether the server has answered it.
///
/// It takes the address that has the most connections, and of those the answered or the unanswered,
/// whichever are more. So peers with no key displace each other first. To displace a client from its
/// own address, they must fill half the room within that client's round trip.
pub(crate) fn to_close(
    oldest_first: impl Iterator<Item = (IpAddr, bool)> + Clone,
) -> impl Iterator<Item = usize> {
    let kinds = oldest_first.map(|(address, stage)| (owner(address), usize::from(stage)));
    let mut counts = HashMap::<_, [usize; 2]>::new();
    kinds.clone().for_each(|(owner, stage)| counts.entry(owner).or_default()[stage] += 1);
    let greediest = kinds.clone().min_by_key(|(owner, stage)| {
        let counts = counts[owner];
        Reverse((counts[0] + counts[1], counts[*stage]))
    });
    kinds.enumerate().filter(move |&(_, kind)| Some(kind) == greediest).map(|(place, _)| place)
}

/// Anyone who has one address of IPv6 has its whole /64.
fn owner(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        address => address,
    }
}

/// Logs what became of connections, at a rate that peers with no key cannot raise.
#[derive(Default)]
pub(crate) struct RateLimitedLog {
    /// The end of the present period.
    until: Option<Instant>,
    count: usize,
    /// The latest that was not named.
    latest: Option<SocketAddr>,
}

impl RateLimitedLog {
    pub(crate) fn add(&mut self, peer: SocketAddr, what: impl Display) {
        self.flush();
        self.until.get_or_insert_with(|| Instant::now() + PERIOD);
        self.count += 1;
        if self.count <= LINES {
            warn!("{peer}: {what}");
        } else {
            self.latest = Some(peer);
        }
    }

    /// Ends a period that is over. Returns the end of one that is not.
    pub(crate) fn flush(&mut self) -> Option<Instant> {
        if self.until.is_some_and(|until| until <= Instant::now())
            && let Self { count, latest: Some(latest), .. } = std::mem::take(self)
        {
            let more = count - LINES;
            warn!("{more} more connections were closed in {PERIOD:?}, the last from {latest}");
        }
        self.until
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn closed(connections: &[(&str, bool)]) -> Vec<usize> {
        to_close(connections.iter().map(|&(address, stage)| (address.parse().unwrap(), stage)))
            .collect()
    }

    #[test]
    fn peers_with_no_key_displace_each_other_and_not_a_client() {
        let client = "192.0.2.1";
        let other = "192.0.2.2";
        assert_eq!(closed(&[(client, false), (other, true), (other, false)]), [1]);
        // On its address, whether it is ahead of them or behind.
        assert_eq!(closed(&[(client, true), (client, false), (client, false)]), [1, 2]);
        assert_eq!(closed(&[(client, false), (client, true), (client, true)]), [1, 2]);
        // With an address each, or with one address written in many ways.
        assert_eq!(closed(&[(other, true), ("192.0.2.3", true), (client, false)]), [0]);
        let network = [(client, true), ("2001:db8::1", true), ("2001:db8::2", true)];
        assert_eq!(closed(&network), [1, 2]);
        assert_eq!(closed(&[(client, true), (other, true), ("::ffff:192.0.2.2", true)]), [1, 2]);
        assert_eq!(closed(&[]), [0; 0]);
    }
}
