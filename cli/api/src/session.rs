//! Getting a session, and ending it.

use std::net::ToSocketAddrs;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use evenbeat_core::length::Length;
use evenbeat_core::params::Mode;
use evenbeat_guest::Process;
use evenbeat_ipc::Attachment;
use evenbeat_runtime::attestation::{Policy, load_policy};
use evenbeat_runtime::client::{SessionRequest, Speed};
use evenbeat_runtime::identity::{PublicKey, SecretKey};
use evenbeat_runtime::{client, load_schedule};

use super::{Error, ErrorKind, Gpu, StreamSet};

/// The parameters of a session. The default is `encrypted` mode, at what the link carries up to
/// 100 Mb/s each way, to the next step of the ladder.
#[derive(Clone, Debug, Default)]
pub struct Options(SessionRequest, Option<Policy>);

impl Options {
    /// Sets how much is hidden. A server accepts only [`Mode::Encrypted`] unless told otherwise.
    #[must_use]
    pub fn mode(mut self, mode: Mode) -> Self {
        self.0.params.mode = mode;
        self
    }

    /// Sets the most that the session sends, in bits a second: `"1G"` each way, `"20M/1G"` up and down,
    /// or `"max"`. It takes the place of any [schedule](Self::schedule).
    pub fn rate(mut self, rate: &str) -> Result<Self, Error> {
        self.0.speed = rate.parse().map_err(|why| Error::new(ErrorKind::Invalid, why))?;
        Ok(self)
    }

    /// Lets the rate fall to 1 Mb/s while the program needs little, which leaks at most this many bits.
    /// There are none unless set, and at most 64. It needs a mode with padding.
    #[must_use]
    pub fn leak_bits(mut self, bits: u8) -> Self {
        self.0.params.leak_bits = bits;
        self
    }

    /// Sets the schedule, by the exact name of a preset, or else by the path of a file. What its lanes add
    /// up to takes the place of any [rate](Self::rate).
    pub fn schedule(mut self, name_or_path: impl AsRef<Path>) -> Result<Self, Error> {
        self.0.params.schedule = load_schedule(name_or_path.as_ref())
            .map_err(|why| Error::new(ErrorKind::Invalid, why))?;
        self.0.speed = Speed::Scheduled;
        Ok(self)
    }

    /// Sets the number of GPUs to take on each server, which is one unless set.
    #[must_use]
    pub fn gpus(mut self, gpus: u8) -> Self {
        self.0.params.gpus = gpus;
        self
    }

    /// Fixes the session's length, so that it shows nothing of the program's.
    #[must_use]
    pub fn duration(mut self, duration: Duration) -> Self {
        self.0.params.length = Length::Fixed(duration);
        self
    }

    /// Sets how long a cut link has to resume: 30 seconds unless set, and at most 10 minutes. Calls
    /// wait meanwhile.
    #[must_use]
    pub fn grace(mut self, grace: Duration) -> Self {
        self.0.params.grace = grace;
        self
    }

    /// Waits for up to this long in the queues of servers that are busy. Unless set, those are an error.
    #[must_use]
    pub fn wait(mut self, longest: Duration) -> Self {
        self.0.wait = longest;
        self
    }

    /// Has the servers keep large uploads under a name, so that later sessions need not send them.
    pub fn keep(mut self, name: &str) -> Result<Self, Error> {
        self.0.keep = Some(name.parse().map_err(|why| Error::new(ErrorKind::Invalid, why))?);
        Ok(self)
    }

    /// Has each server prove that it meets the policy in this file, before it is given any key. If
    /// one cannot, there is no session, and the error's kind is [`ErrorKind::Attestation`].
    pub fn attest(mut self, policy: impl AsRef<Path>) -> Result<Self, Error> {
        self.1 =
            Some(load_policy(policy.as_ref()).map_err(|why| Error::new(ErrorKind::Invalid, why))?);
        Ok(self)
    }

    fn request(self) -> Result<SessionRequest, Error> {
        let params = &self.0.params;
        if params.leak_bits > 0 && !params.mode.pads_wire() {
            let why = format!("`{}` mode has no padding for `leak_bits` to lower", params.mode);
            return Err(Error::new(ErrorKind::Invalid, why));
        }
        Ok(self.0)
    }
}

/// GPUs behind a schedule.
///
/// Dropping one that came from [`connect`](Self::connect) waits as [`close`](Self::close) does.
pub struct Session {
    gpus: Vec<Gpu>,
    /// The client, if it runs in this process.
    own: Option<client::Session>,
}

impl Session {
    /// Joins the session that `evenbeat run` started this program in. That session keeps its
    /// schedule even if this process crashes or is killed.
    pub fn inherit() -> Result<Self, Error> {
        Ok(Self { gpus: Gpu::all(Process::from_environment().map_err(Error::guest)?), own: None })
    }

    /// Starts a session with a server. Its schedule runs on threads of this process, so an
    /// observer sees it if the process dies.
    ///
    /// Those threads get cores of their own. Until the session ends, this process's other threads
    /// and its descendants are kept off them.
    pub fn connect(
        server: impl ToSocketAddrs,
        key: &SecretKey,
        server_key: PublicKey,
        options: Options,
    ) -> Result<Self, Error> {
        let policy = options.1.clone();
        let request = options.request()?;
        let remote = client::Remote::at(server, server_key)
            .map_err(|error| Error::handshake(error.into()))?;
        let own = client::Session::connect_all(&[remote.with_policy(policy)], key, request);
        Self::holding(own.map_err(|(_, error)| Error::handshake(error))?)
    }

    /// The same with several servers, each given with its key. The session's GPUs are those of the
    /// first, and then those of the next.
    pub fn connect_all(
        servers: &[(&str, PublicKey)],
        key: &SecretKey,
        options: Options,
    ) -> Result<Self, Error> {
        let remote = |&(name, key): &(&str, PublicKey)| {
            let found = client::Remote::find(name, key).map(|it| it.with_policy(options.1.clone()));
            found.map_err(|error| Error::handshake(error.into()).at(name))
        };
        let remotes = servers.iter().map(remote).collect::<Result<Vec<_>, _>>()?;
        let own = client::Session::connect_all(&remotes, key, options.request()?).map_err(
            |(server, error)| match server {
                Some(server) => Error::handshake(error).at(servers[server].0),
                None => Error::handshake(error),
            },
        );
        Self::holding(own?)
    }

    /// The session's first GPU.
    pub fn gpu(&self) -> &Gpu {
        &self.gpus[0]
    }

    /// All its GPUs.
    pub fn gpus(&self) -> &[Gpu] {
        &self.gpus
    }

    /// Makes a stream on each of its GPUs.
    pub fn streams(&self) -> Result<StreamSet<'static>, Error> {
        StreamSet::on(self.gpus.iter())
    }

    /// Leaves the session, and abandons work that was not waited for. If this process holds the
    /// schedule, it first sends cover until the session's length is up; an error then means that
    /// the link closed early.
    pub fn close(mut self) -> Result<(), Error> {
        self.pad()
    }

    fn holding(own: client::Session) -> Result<Self, Error> {
        let attach = || {
            let pair = UnixStream::pair()
                .and_then(|(ours, theirs)| own.admit(theirs).and_then(|()| Attachment::take(ours)));
            Process::attach(pair.map_err(|error| Error::new(ErrorKind::Connect, error))?)
                .map_err(Error::guest)
        };
        let process = attach().inspect_err(|_| own.cut_short())?;
        Ok(Self { gpus: Gpu::all(process), own: Some(own) })
    }

    fn pad(&mut self) -> Result<(), Error> {
        let Some(own) = self.own.take() else { return Ok(()) };
        own.program_ended();
        own.wait().map_err(Error::failure)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let _ = self.pad();
    }
}
