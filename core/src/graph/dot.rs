//! A graph in the language of Graphviz.

use super::{Body, GraphError, GraphId, Graphs};
use crate::failure::printable;

impl<W: Clone> Graphs<W> {
    /// Draws a graph. Each child is a cluster beside it, with a dashed edge from its node.
    pub fn dot(&self, top: GraphId, describe: impl Fn(&W) -> String) -> Result<String, GraphError> {
        let mut text = String::from("digraph dot {\n");
        for graph in self.family(top)? {
            text += &format!("subgraph cluster_{0} {{\nlabel=\"graph {0}\";\n", graph.0);
            let mut nested = String::new();
            for id in self.nodes(graph)? {
                let label = match &self.node(id)?.body {
                    Body::Empty => "EMPTY".into(),
                    Body::Work(work) => {
                        printable(&describe(work)).replace('\\', "\\\\").replace('"', "\\\"")
                    }
                    &Body::Child(child) => {
                        for root in self.roots(child)? {
                            nested += &format!("node{} -> node{} [style=dashed];\n", id.0, root.0);
                        }
                        format!("GRAPH {}", child.0)
                    }
                };
                text += &format!("node{} [shape=box, label=\"{label}\"];\n", id.0);
            }
            for (from, to) in self.edges(graph)? {
                text += &format!("node{} -> node{};\n", from.0, to.0);
            }
            text += &format!("}}\n{nested}");
        }
        Ok(text + "}\n")
    }
}
