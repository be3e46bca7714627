//! Replacing a session's workers, with no change on the wire.
//!
//! Every record's header names a [`Generation`] of workers, and no message asks for a restart.
//!
//! 1. The client stops sending content, and names the next generation in a record of cover.
//! 2. Once all of a server's flows up have carried such cover, nothing for the old workers is on its
//!    way. The server ends them and starts new ones, and then names their generation too,
//!    first with each one's public key.
//! 3. Once all flows down have done so, nothing from the old workers is on its way, and both ends
//!    have all their credit. The client sends content again.

/// The number of times that a session's workers have been replaced.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Generation(pub u16);

/// Waits until each of some flows has named a new generation.
pub struct GenerationBarrier {
    flows: Vec<Generation>,
    agreed: Generation,
}

impl GenerationBarrier {
    /// For the start of a session.
    pub fn new(flows: usize) -> Self {
        Self { flows: vec![Generation::default(); flows], agreed: Generation::default() }
    }

    /// Notes the generation that a flow has named. Returns a generation once, when the last flow has
    /// reached it.
    pub fn on_named(&mut self, flow: usize, generation: Generation) -> Option<Generation> {
        if generation <= self.flows[flow] {
            return None;
        }
        self.flows[flow] = generation;
        let least = self.flows.iter().copied().min()?;
        (std::mem::replace(&mut self.agreed, least) < least).then_some(least)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_generation_is_agreed_once_when_the_last_flow_reaches_it() {
        let mut barrier = GenerationBarrier::new(2);
        let named = [(0, 1), (0, 1), (0, 3), (1, 1), (1, 1), (1, 0), (1, 3)];
        let agreed = named.map(|(flow, it)| barrier.on_named(flow, Generation(it)).map(|it| it.0));
        assert_eq!(agreed, [None, None, None, Some(1), None, None, Some(3)]);
    }
}
