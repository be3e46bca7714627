//! Passes the daemon's lines on to standard error, and draws its progress if that is a terminal.
//!
//! The program writes to the same terminal at any time, unseen. So the line is drawn below the cursor,
//! which is then put back. A line that the program has begun, such as its own progress bar, stays whole,
//! and what it writes next goes where it would have gone.

use std::io::{self, Write};

use rustix::process::getpgrp;
use rustix::termios::{LocalModes, tcgetattr, tcgetpgrp, tcgetwinsize};

use super::PROGRESS;

/// Erases from the cursor to the end of the screen.
const ERASE_BELOW: &str = "\x1b[J";
/// Down a row, which scrolls at the bottom, and up again. Both keep the column.
const MAKE_ROW: &str = "\x1bD\x1bM";
/// Saves the cursor, and goes to the start of the next row.
const LEAVE: &str = "\x1b7\x1bE";
const RETURN: &str = "\x1b8";
/// For a terminal that does not say.
const USUAL_COLUMNS: usize = 80;

/// Dropping it clears the line.
pub struct Terminal {
    is_dumb: bool,
    is_drawn: bool,
}

impl Terminal {
    pub fn new() -> Self {
        Self { is_dumb: std::env::var_os("TERM").is_some_and(|it| it == "dumb"), is_drawn: false }
    }

    /// Takes one of the daemon's lines, without its end.
    pub fn echo(&mut self, line: &str) {
        let text = match line.strip_prefix(PROGRESS) {
            Some(words) => self.redraw(words),
            None => self.redraw("") + line + "\n",
        };
        let _ = io::stderr().write_all(text.as_bytes());
    }

    /// What replaces the line with these words, or with nothing.
    fn redraw(&mut self, words: &str) -> String {
        let was_drawn = std::mem::take(&mut self.is_drawn);
        // In the background the screen is another job's, even if our line is still on it.
        let is_ours = || tcgetpgrp(io::stderr()).is_ok_and(|group| group == getpgrp());
        if self.is_dumb || words.is_empty() && !was_drawn || !is_ours() {
            return String::new();
        }
        // A pager, an editor or a prompt reads key by key, and lays the screen out itself.
        let modes = tcgetattr(io::stderr()).map(|settings| settings.local_modes);
        if words.is_empty() || !modes.is_ok_and(|modes| modes.contains(LocalModes::ICANON)) {
            return if was_drawn { ERASE_BELOW.into() } else { String::new() };
        }
        self.is_drawn = true;
        let columns = tcgetwinsize(io::stderr()).map_or(0, |size| size.ws_col.into());
        // A line that wrapped could scroll the screen under the saved cursor.
        let width = if columns == 0 { USUAL_COLUMNS } else { columns } - 1;
        let line = format!("evenbeat: {words}");
        format!("{ERASE_BELOW}{MAKE_ROW}{LEAVE}{line:.width$}{RETURN}")
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.echo(PROGRESS);
    }
}
