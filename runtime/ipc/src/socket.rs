//! How two processes find each other and exchange rings.

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use rustix::io::retry_on_intr;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};

use crate::{Consumer, PoolReader, PoolWriter, Producer, ring};

/// The environment variable in which `evenbeat run` gives its program the name of a [`Listener`].
pub const SESSION_VARIABLE: &str = "EVENBEAT_SESSION";

const MOST_FILES: usize = 64;

/// One end of a pair of rings, with the socket that shows the other end to be alive.
pub struct Attachment {
    /// Messages to the other end.
    pub producer: Producer,
    /// Messages from the other end.
    pub consumer: Consumer,
    /// Carries nothing more; see [`wait_for_close`].
    pub socket: UnixStream,
    /// At the end that took the rings, any buffer pools that came with them.
    pub pools: Option<Pools>,
}

/// A program's view of its client's buffer pools.
pub struct Pools {
    /// It writes uploads here.
    pub up: PoolWriter,
    /// It reads downloads from here.
    pub down: PoolReader,
}

impl Attachment {
    /// Makes two rings for messages of up to `len` bytes, and offers them to the other end.
    pub fn offer(socket: UnixStream, len: usize) -> io::Result<Self> {
        Self::offer_with(socket, len, None)
    }

    /// The same, with the files of its [`Pools`], up and down.
    pub fn offer_with(
        socket: UnixStream,
        len: usize,
        pools: Option<[BorrowedFd<'_>; 2]>,
    ) -> io::Result<Self> {
        let out = ring(1, len)?;
        let back = ring(1, len)?;
        let files = [Some([out.as_fd(), back.as_fd()]), pools].into_iter().flatten().flatten();
        send_files(&socket, &files.collect::<Vec<_>>())?;
        let producer = Producer::open(out)?;
        let consumer = Consumer::open(back)?;
        Ok(Self { producer, consumer, socket, pools: None })
    }

    /// Takes the rings that the other end offers.
    pub fn take(socket: UnixStream) -> io::Result<Self> {
        let files = receive_files(&socket)?;
        let (back, out, pools) = match &files[..] {
            [back, out] => (back, out, None),
            [back, out, up, down] => (
                back,
                out,
                Some(Pools { up: PoolWriter::open(up)?, down: PoolReader::open(down)? }),
            ),
            _ => return Err(io::Error::other("the session did not admit this process")),
        };
        Ok(Self { producer: Producer::open(out)?, consumer: Consumer::open(back)?, socket, pools })
    }

    /// Connects to a [`Listener`] of the same user, and takes the rings that it offers.
    pub fn connect(name: &str) -> io::Result<Self> {
        Self::take(connect(name)?)
    }
}

/// Where a session's processes attach. Its name is abstract, so a crash leaves no file behind.
pub struct Listener(UnixListener);

impl Listener {
    /// Takes a name.
    pub fn bind(name: &str) -> io::Result<Self> {
        UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?).map(Self)
    }

    /// Waits for a process of this user. Any user can reach an abstract name; the rest are
    /// turned away.
    pub fn accept(&self) -> io::Result<UnixStream> {
        loop {
            let (socket, _) = self.0.accept()?;
            if same_user(&socket) {
                return Ok(socket);
            }
        }
    }

    /// Makes [`accept`](Self::accept) fail, in any thread that waits in it and from now on.
    pub fn close(&self) {
        let _ = net::shutdown(&self.0, net::Shutdown::Both);
    }
}

/// Connects to a [`Listener`] of the same user.
pub fn connect(name: &str) -> io::Result<UnixStream> {
    let socket = UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?)?;
    if !same_user(&socket) {
        // A peer with no process ID here cannot be told from another user's.
        let why = match net::sockopt::socket_peercred(&socket) {
            Ok(_) => "the session is another user's",
            Err(_) => "the session is in another PID namespace",
        };
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, why));
    }
    Ok(socket)
}

/// Hands up to 64 open files to the other end.
pub fn send_files(socket: &UnixStream, files: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_FILES))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !control.push(SendAncillaryMessage::ScmRights(files)) {
        return Err(io::Error::new(io::ErrorKind::InvalidInput, "too many files"));
    }
    retry_on_intr(|| {
        net::sendmsg(socket, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)
    })?;
    Ok(())
}

/// Takes the files of one [`send_files`]. There are none if the other end has gone.
pub fn receive_files(socket: &UnixStream) -> io::Result<Vec<OwnedFd>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_FILES))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::CMSG_CLOEXEC;
    let received = retry_on_intr(|| {
        net::recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, flags)
    })?;
    if received.flags.contains(net::ReturnFlags::CTRUNC) {
        // The kernel drops the files that this process has no descriptors for.
        return Err(rustix::io::Errno::MFILE.into());
    }
    let mut files = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(received) = message {
            files.extend(received);
        }
    }
    Ok(files)
}

/// Returns once the other end has exited, or either end has shut the socket down. A process that
/// is killed cannot close its rings, so a thread waits here and then closes them for it.
pub fn wait_for_close(mut socket: &UnixStream) {
    while socket.read(&mut [0]).is_err_and(|error| error.kind() == io::ErrorKind::Interrupted) {}
}

fn same_user(socket: &UnixStream) -> bool {
    net::sockopt::socket_peercred(socket).is_ok_and(|peer| peer.uid == rustix::process::geteuid())
}
