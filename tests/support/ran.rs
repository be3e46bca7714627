//! What a program printed, and whether it succeeded.

use std::process::Command;

#[derive(Debug)]
pub struct Ran {
    pub success: bool,
    pub out: String,
    pub err: String,
}

impl Ran {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap_or_else(|error| {
            panic!("these tests need {:?}, which did not start: {error}", command.get_program())
        });
        let [out, err] =
            [output.stdout, output.stderr].map(|it| String::from_utf8_lossy(&it).into());
        Self { success: output.status.success(), out, err }
    }

    pub fn succeeded(self) -> Self {
        assert!(self.success, "{}{}", self.out, self.err);
        self
    }
}
