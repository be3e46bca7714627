//! Tells this process's own connections on loopback from those of the machine's other users.

use std::fs;
use std::net::{SocketAddr, TcpStream};
use std::path::Path;

/// The kernel's table may pass over a socket while others come and go.
const READS: usize = 3;

/// Whether the other end of an accepted connection is in this process. Where the kernel's table does not
/// show even the near end to be, any is taken to be.
pub(super) fn is_ours(socket: &TcpStream) -> bool {
    let (Ok(peer), Ok(near)) = (socket.peer_addr(), socket.local_addr()) else { return false };
    has_socket([peer, near]) || !has_socket([near, peer])
}

/// Whether this process has a socket from one address to another.
fn has_socket(ends: [SocketAddr; 2]) -> bool {
    let ends = ends.map(as_listed);
    let link = |row: &str| match row.split_whitespace().collect::<Vec<_>>()[..] {
        [_, from, to, _, _, _, _, _, _, inode, ..] if ends == [from, to] => {
            Some(format!("socket:[{inode}]"))
        }
        _ => None,
    };
    let read = |_| fs::read_to_string("/proc/thread-self/net/tcp").ok()?.lines().find_map(link);
    let Some(link) = (0..READS).find_map(read) else { return false };
    let mut files = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    files.any(|file| fs::read_link(file.path()).is_ok_and(|it| it == Path::new(&link)))
}

fn as_listed(address: SocketAddr) -> String {
    let SocketAddr::V4(address) = address else { return String::new() };
    format!("{:08X}:{:04X}", u32::from_ne_bytes(address.ip().octets()), address.port())
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;
    use std::process::Command;

    use super::*;

    #[test]
    fn another_process_is_not_ours() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let _ours = TcpStream::connect(address).unwrap();
        assert!(is_ours(&listener.accept().unwrap().0));
        let script = format!("read </dev/tcp/127.0.0.1/{}", address.port());
        let mut other = Command::new("bash").args(["-c", &script]).spawn().unwrap();
        assert!(!is_ours(&listener.accept().unwrap().0));
        other.wait().unwrap();
    }
}
