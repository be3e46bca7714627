//! Stands in for the guest's `trace` module. No model is traced.

use evenbeat_core::program::{Point, Question, Request};

pub struct Trace;

#[derive(Clone, Copy)]
pub enum Cause<'a> {
    Points(&'a [Point]),
    Other(&'static str),
}

impl Trace {
    pub fn from_environment() -> Self {
        Self
    }

    pub fn sending(&self, _: &Request) {}

    pub fn loaded<Module>(&self, _: Question, _: Module) {}

    pub fn settled(&self, _: Point) {}

    pub fn wait(&self, _: Cause<'_>) -> Option<()> {
        None
    }
}
