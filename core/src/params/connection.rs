//! The kinds of connection that a GPU has, and a table with an entry for each.

use std::ops::{Index, IndexMut};

use serde::{Deserialize, Serialize};

/// One of a GPU's two-way paths for records.
///
/// The first two kinds cross the network to the client. The other two stay within the server: down,
/// they lead to the GPU that is so many places on, and up, they come from the one that far back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Connection {
    /// Commands from the client, and reports to it.
    Commands,
    /// Bulk data from and to the client. These are numbered from zero, and take turns.
    Data(u8),
    /// Bulk data between two GPUs.
    PeerData(PeerChannel),
    /// How many commands each queue of one GPU has completed, for another GPU that waits for them.
    PeerProgress(PeerChannel),
}

impl Connection {
    /// Its place among the connections to the client: commands first, and then data.
    ///
    /// # Panics
    ///
    /// For a connection between GPUs. [`PerConnection`] is indexed by every kind.
    pub fn wire_index(self) -> usize {
        match self {
            Self::Commands => 0,
            Self::Data(turn) => 1 + usize::from(turn),
            Self::PeerData(_) | Self::PeerProgress(_) => panic!("{self:?} is not on the wire"),
        }
    }
}

/// The way from one GPU to another of its server. The GPUs stand in a ring, and both ends name the
/// channel by how many places on its destination is, from one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PeerChannel(pub u8);

impl PeerChannel {
    /// Its place among a GPU's peer channels. Channel zero does not exist, and is out of any range.
    pub fn index(self) -> usize {
        usize::from(self.0).wrapping_sub(1)
    }
}

/// One value for each of a GPU's connections.
#[derive(Clone, Debug)]
pub struct PerConnection<T> {
    on_wire: Vec<T>,
    peer_data: Vec<T>,
    peer_progress: Vec<T>,
}

impl<T> PerConnection<T> {
    /// Adds the value of the next connection of its kind.
    pub fn push(&mut self, connection: Connection, value: T) {
        let (values, index) = self.locate_mut(connection);
        assert_eq!(index, values.len(), "the connections of a kind come in order");
        values.push(value);
    }

    /// All values: commands, data, peer data and then peer progress.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.on_wire.iter().chain(&self.peer_data).chain(&self.peer_progress)
    }

    /// The same, to change them.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.on_wire.iter_mut().chain(&mut self.peer_data).chain(&mut self.peer_progress)
    }

    fn locate_mut(&mut self, connection: Connection) -> (&mut Vec<T>, usize) {
        match connection {
            Connection::PeerData(channel) => (&mut self.peer_data, channel.index()),
            Connection::PeerProgress(channel) => (&mut self.peer_progress, channel.index()),
            on_wire => (&mut self.on_wire, on_wire.wire_index()),
        }
    }
}

impl<T> Default for PerConnection<T> {
    fn default() -> Self {
        Self { on_wire: Vec::new(), peer_data: Vec::new(), peer_progress: Vec::new() }
    }
}

impl<T> FromIterator<(Connection, T)> for PerConnection<T> {
    fn from_iter<I: IntoIterator<Item = (Connection, T)>>(entries: I) -> Self {
        let mut table = Self::default();
        entries.into_iter().for_each(|(connection, value)| table.push(connection, value));
        table
    }
}

impl<T> Index<Connection> for PerConnection<T> {
    type Output = T;

    fn index(&self, connection: Connection) -> &T {
        match connection {
            Connection::PeerData(channel) => &self.peer_data[channel.index()],
            Connection::PeerProgress(channel) => &self.peer_progress[channel.index()],
            on_wire => &self.on_wire[on_wire.wire_index()],
        }
    }
}

impl<T> IndexMut<Connection> for PerConnection<T> {
    fn index_mut(&mut self, connection: Connection) -> &mut T {
        let (values, index) = self.locate_mut(connection);
        &mut values[index]
    }
}
