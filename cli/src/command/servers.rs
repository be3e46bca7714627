//! The servers of a command: as the user has named them, and then ready to be dialled.

use anyhow::{Context, Result, anyhow};
use evenbeat::{PublicKey, SecretKey};
use evenbeat_attest::Policy;
use evenbeat_core::failure::printable;
use evenbeat_runtime::HandshakeError;
use evenbeat_runtime::client::{ConnectError, Remote, Session, SessionRequest};

use super::config::Entry;
use super::launch::{self, Caller, Commands, Node, Purpose, Settings, Terms, Wish};
use super::speed::how_to_pass_udp;

/// Servers that have been named. Some may have yet to be started.
pub struct Plan {
    pub key: SecretKey,
    pub entries: Vec<Entry>,
    /// One for each entry, or none.
    pub policies: Vec<Policy>,
    /// On each, if the user has said.
    pub gpus: Option<u8>,
    /// What the flags say of those that are to be started.
    pub settings: Settings,
}

/// Dropping it ends those that were started for it.
pub struct Servers {
    pub key: SecretKey,
    /// As the user calls them.
    pub names: Vec<String>,
    /// What each must prove, or nothing if none is to be attested.
    pub policies: Vec<Policy>,
    /// The number of GPUs to take on each.
    pub gpus: u8,
    each: Vec<Server>,
    commands: Commands,
}

enum Server {
    Standing { address: String, key: PublicKey },
    Launched(Box<Node>),
}

impl Plan {
    /// Whether any server is one that a command starts.
    pub fn launches(&self) -> bool {
        self.entries.iter().any(|entry| entry.target().is_some())
    }

    /// Starts those that need it, which may mean a login or a long wait in a queue.
    pub fn start(self, purpose: Purpose, caller: Caller, settings: Settings) -> Result<Servers> {
        let Self { key, entries, policies, gpus, .. } = self;
        let settings = settings.over(self.settings);
        let wish = |entry: &Entry| {
            let target = entry.target()?;
            Some(Wish {
                name: entry.name.clone().unwrap_or_else(|| target.name()),
                target,
                direct: entry.direct.unwrap_or_default(),
                settings: settings.clone().over(entry.settings()),
                is_attested: !policies.is_empty(),
            })
        };
        let wishes: Vec<_> = entries.iter().filter_map(wish).collect();
        let by_via = entries.iter().filter(|entry| entry.via.is_some()).count();
        if matches!(purpose, Purpose::Session(_)) && (1..entries.len()).contains(&by_via) {
            launch::forbid_choice()?;
        }
        let (commands, nodes) = launch::start(&wishes, Terms { key: &key, purpose, gpus, caller })?;
        let mut nodes = nodes.into_iter();
        let (names, each) = Default::default();
        let mut servers = Servers { key, names, policies: Vec::new(), gpus: 1, each, commands };
        for (index, entry) in entries.into_iter().enumerate() {
            let policy = policies.get(index);
            match entry.address.zip(entry.server_key) {
                Some((address, key)) => {
                    let name = entry.name.unwrap_or_default();
                    servers.add(name, Server::Standing { address, key }, policy);
                }
                None => {
                    for node in nodes.next().into_iter().flatten() {
                        servers.add(node.name.clone(), Server::Launched(node.into()), policy);
                    }
                }
            }
        }
        let offered = |server: &Server| if let Server::Launched(it) = server { it.gpus } else { 1 };
        servers.gpus = gpus.or(servers.each.iter().map(offered).min()).unwrap_or(1);
        Ok(servers)
    }
}

impl Servers {
    /// Starts a session on all of them. Those that were started for it end when it does.
    pub fn connect(&self, mut request: SessionRequest) -> Result<Session> {
        request.params.gpus = self.gpus;
        let remotes = (0..self.each.len()).map(|index| self.find(index));
        let remotes = remotes.collect::<Result<Vec<_>>>()?;
        let explain = |(server, error): ConnectError| match (server, self.explain(error)) {
            (Some(server), why) => anyhow!("{}: {why}", self.names[server]),
            (None, why) => anyhow!(why),
        };
        let session = Session::connect_all(&remotes, &self.key, request).map_err(explain)?;
        self.commands.end_with(&session).inspect_err(|_| session.cut_short())?;
        Ok(session)
    }

    /// Looks up the address of one.
    pub fn find(&self, index: usize) -> Result<Remote> {
        let found = match &self.each[index] {
            Server::Standing { address, key } => {
                Remote::find(address, *key).with_context(|| printable(address))?
            }
            Server::Launched(node) => node.remote.clone(),
        };
        Ok(found.with_policy(self.policies.get(index).cloned()))
    }

    /// The name of the command whose streams lead to one, if it is not dialled.
    pub fn through(&self, index: usize) -> Option<&str> {
        let Server::Launched(node) = &self.each[index] else { return None };
        node.through.as_deref()
    }

    /// What to do if datagrams do not reach one. `None` if the user has asked for no open port.
    pub fn udp_advice(&self, index: usize) -> Option<String> {
        let node = match &self.each[index] {
            Server::Standing { address, .. } => {
                let port = address.rsplit(':').next().unwrap_or_default();
                return Some(how_to_pass_udp(printable(port)));
            }
            Server::Launched(node) => node,
        };
        let port = node.port?;
        Some(match &node.through {
            None => how_to_pass_udp(port),
            Some(command) => format!(
                "going through `{command}` is slower where packets are lost, and ends if that does: \
                 open port {port} for TCP and UDP, or pass --direct off"
            ),
        })
    }

    /// Says why one would not talk, and what to do about it.
    pub fn explain(&self, error: HandshakeError) -> String {
        let has_standing = self.each.iter().any(|it| matches!(it, Server::Standing { .. }));
        match error {
            HandshakeError::WrongKey => {
                "wrong key: the server's key is not the one in --server-key or the config file"
                    .into()
            }
            HandshakeError::KeyNotAccepted => {
                format!("wrong key: the server does not allow {}", self.key.public())
            }
            HandshakeError::Io(error)
                if error.kind() == std::io::ErrorKind::ConnectionRefused && has_standing =>
            {
                format!("{error}; `evenbeat serve` listens only on loopback unless given --listen")
            }
            error => error.to_string(),
        }
    }

    fn add(&mut self, name: String, server: Server, policy: Option<&Policy>) {
        self.names.push(name);
        self.each.push(server);
        self.policies.extend(policy.cloned());
    }
}
