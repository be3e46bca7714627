//! Threads, clocks and sockets around the core: client, server and relay.
