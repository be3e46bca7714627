//! Where a launched server listens, and whether its client can dial that.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::str::FromStr;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Error, Result};
use evenbeat::{PublicKey, SecretKey};
use evenbeat_runtime::HandshakeError;
use evenbeat_runtime::client::Remote;
use evenbeat_runtime::store::remote;
use serde::{Deserialize, Serialize};

use super::Wish;
use super::messages::Offer;
use super::target::Target;
use crate::command::spawn;

/// The first is that of `serve`, which a firewall may have been opened for.
const USUAL_PORTS: (u16, u16) = (7441, 7460);
/// A server that has not proved its key in this time is taken to be behind a firewall.
const DIAL_TIME: Duration = Duration::from_secs(2);
/// The most addresses that are tried for each source of them.
const ADDRESSES: usize = 4;

/// The ports that a server may listen on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Direct {
    /// The usual ones, or any if those are taken.
    #[default]
    Usual,
    /// From one to the other.
    Ports(u16, u16),
    /// It is reached only through its command.
    Off,
}

/// Where a server is to listen, and what it tells its client of that.
pub struct Place {
    /// To be tried in turn.
    pub candidates: Vec<SocketAddr>,
    pub addresses: Vec<IpAddr>,
    pub hostname: Option<String>,
}

impl Direct {
    fn allows(self, port: u16) -> bool {
        match self {
            // If those are taken, the system chooses one that needs no privilege.
            Self::Usual => port >= 1024,
            Self::Ports(first, last) => (first..=last).contains(&port),
            Self::Off => false,
        }
    }
}

impl FromStr for Direct {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let ports = first.parse().ok().zip(last.parse().ok());
        let ports = ports.filter(|&(first, last)| 0 < first && first <= last);
        let direct = ports.map(|(first, last)| Self::Ports(first, last));
        let direct = direct.or((text == "off").then_some(Self::Off));
        direct.context("expected a port, a range such as 7441-7460, or `off`")
    }
}

impl Place {
    /// It listens on as little as it can: on the address that `ssh` came to, or on loopback for a client
    /// beside it. A node or a container knows no better than all its addresses.
    pub fn choose(direct: Direct, is_beside_client: bool) -> Self {
        let ports: Vec<_> = match direct {
            Direct::Usual => (USUAL_PORTS.0..=USUAL_PORTS.1).chain([0]).collect(),
            Direct::Ports(first, last) => (first..=last).collect(),
            Direct::Off => return Self::hidden(),
        };
        let on = |ip: IpAddr| ports.iter().map(|&port| (ip, port).into()).collect();
        match ssh_address() {
            // A port has been forwarded to its loopback, or else `ssh` knows the address anyway.
            Some(ip) => {
                let addresses = Vec::from_iter((!ip.is_loopback()).then_some(ip));
                Self { candidates: on(ip), addresses, hostname: None }
            }
            None if is_beside_client => {
                let addresses = vec![Ipv4Addr::LOCALHOST.into()];
                Self { candidates: on(addresses[0]), addresses, hostname: None }
            }
            None => {
                let addresses: Vec<_> = remote_addresses(&hostname()).collect();
                let is_ipv6 = !addresses.is_empty() && addresses.iter().all(IpAddr::is_ipv6);
                let any = if is_ipv6 {
                    Ipv6Addr::UNSPECIFIED.into()
                } else {
                    Ipv4Addr::UNSPECIFIED.into()
                };
                Self { candidates: on(any), addresses, hostname: Some(hostname()) }
            }
        }
    }

    /// For a server that only its own end of the tunnel dials.
    pub fn hidden() -> Self {
        let candidates = vec![(Ipv4Addr::LOCALHOST, 0).into()];
        Self { candidates, addresses: Vec::new(), hostname: None }
    }
}

/// The same for two processes only if they share a loopback.
pub fn machine() -> String {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id");
    let network = std::fs::read_link("/proc/self/ns/net").unwrap_or_default();
    format!("{}{}", boot.unwrap_or_else(|_| hostname()).trim(), network.display())
}

pub fn hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

/// Tries all the addresses that a server may have at once, and gives the first at which it proves its key.
pub fn dial(
    wish: &Wish,
    offer: &Offer,
    is_beside_client: bool,
    (key, server): (&SecretKey, PublicKey),
) -> Option<SocketAddr> {
    let port = offer.port.filter(|&port| wish.direct.allows(port))?;
    let (sender, proved) = mpsc::channel();
    let key = key.clone();
    let try_each = move |ips: Vec<IpAddr>| {
        for address in ips.into_iter().take(ADDRESSES).map(|ip| SocketAddr::new(ip, port)) {
            let (sender, key) = (sender.clone(), key.clone());
            // The list of stores is the least that a server can be asked for.
            let _ = spawn(move || {
                let found = Remote::find(&address.to_string(), server).ok()?;
                let answer = remote::ask(&found, &key, None);
                matches!(answer, Ok(_) | Err(HandshakeError::Refused(_)))
                    .then(|| sender.send(address))
            });
        }
    };
    let offered = offer.addresses.iter().copied();
    try_each(offered.filter(|ip| is_remote(ip) || is_beside_client && ip.is_loopback()).collect());
    let (target, hostname) = (wish.target.clone(), offer.hostname.clone());
    let _ = spawn(move || match target {
        Target::Ssh(..) => {
            try_each(target.ssh_hostname().and_then(|host| look_up(&host).ok()).unwrap_or_default())
        }
        Target::Via(_) => try_each(hostname.iter().flat_map(|it| remote_addresses(it)).collect()),
    });
    proved.recv_timeout(DIAL_TIME).ok()
}

/// The address that this machine's `sshd` was reached at. A job or a container may have inherited another's.
fn ssh_address() -> Option<IpAddr> {
    let connection = std::env::var("SSH_CONNECTION").ok()?;
    let ip: IpAddr = connection.split(' ').nth(2)?.parse().ok()?;
    std::net::UdpSocket::bind((ip, 0)).is_ok().then_some(ip.to_canonical())
}

fn remote_addresses(host: &str) -> impl Iterator<Item = IpAddr> + use<> {
    look_up(host).unwrap_or_default().into_iter().filter(is_remote).take(ADDRESSES)
}

/// Whether another machine may have it. A server must not aim its client at the client's own services.
fn is_remote(ip: &IpAddr) -> bool {
    let ip = ip.to_canonical();
    let is_of_link = match ip {
        IpAddr::V4(ip) => ip.is_link_local() || ip.is_broadcast(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    };
    !(is_of_link || ip.is_loopback() || ip.is_unspecified() || ip.is_multicast())
}

fn look_up(host: &str) -> io::Result<Vec<IpAddr>> {
    Ok((host, 0).to_socket_addrs()?.map(|address| address.ip()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_is_dialled_only_where_one_may_be() {
        let is_tried = |text: &str| is_remote(&text.parse().unwrap());
        assert!(["192.0.2.1", "10.0.0.1", "2001:db8::1"].into_iter().all(is_tried));
        let own = ["127.0.0.1", "::ffff:127.0.0.1", "0.0.0.0", "169.254.0.1", "fe80::1", "ff02::1"];
        assert!(!own.into_iter().any(is_tried));
        let allowed = |direct: Direct| [22, 7441, 9000].map(|port| direct.allows(port));
        assert_eq!(allowed(Direct::Usual), [false, true, true]);
        assert_eq!(allowed("7000-7441".parse().unwrap()), [false, true, false]);
        assert_eq!(allowed(Direct::Off), [false; 3]);
    }
}
