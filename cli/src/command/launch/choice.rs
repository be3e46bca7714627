//! The user's choice of cards, which a server of `--via` applies whether or not its command passes the
//! environment on.

use anyhow::{Result, bail};
use evenbeat_core::failure::printable;
use serde::{Deserialize, Serialize};

use super::target::Target;
use crate::command::local::{VISIBLE_DEVICES, visible_devices};

/// Variables such as `CUDA_VISIBLE_DEVICES`, and their values on the client.
#[derive(Default, Serialize, Deserialize)]
pub struct Choice(Vec<(String, String)>);

impl Choice {
    /// A command that names a variable, as with `env`, has a choice of its own.
    pub fn for_target(target: &Target) -> Self {
        let Target::Via(words) = target else { return Self::default() };
        let open = visible_devices().into_iter().filter(|(name, _)| !words.mention(name));
        Self(open.map(|(name, value)| (name, value.to_string_lossy().into_owned())).collect())
    }

    /// On the server: the variables that its driver must be given.
    pub fn missing(
        &self,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Vec<(String, String)>> {
        // Slurm chooses a job's cards itself, as for any program that `srun` starts.
        if variable("SLURM_STEP_NUM_TASKS").is_some() {
            return Ok(Vec::new());
        }
        let mut missing = Vec::new();
        for (name, ours) in self.0.iter().filter(|it| VISIBLE_DEVICES.contains(&it.0.as_str())) {
            match variable(name) {
                None => missing.push((name.clone(), ours.clone())),
                Some(theirs) if theirs == *ours => {}
                Some(theirs) => bail!(
                    "{name} is `{}` here and `{}` there; unset it here, or set it in the command \
                     with `env`",
                    printable(ours),
                    printable(&theirs)
                ),
            }
        }
        Ok(missing)
    }
}

/// For a session in which only some servers are started by `--via`.
pub fn forbid_choice() -> Result<()> {
    let Some((name, _)) = visible_devices().into_iter().next() else { return Ok(()) };
    bail!(
        "{name} would choose among the cards of --via, and again among the session's GPUs, since \
         there are other servers too; unset it, and set it with `env` in the command of --via or in \
         the program's"
    )
}
