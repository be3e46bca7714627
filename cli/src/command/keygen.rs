//! `evenbeat keygen`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use evenbeat::SecretKey;

#[derive(clap::Args)]
pub struct Args {
    /// Where to keep the secret key. An existing file is never overwritten
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
}

pub fn main(args: &Args) -> Result<()> {
    let key = SecretKey::generate();
    key.save(&args.out)?;
    Ok(writeln!(std::io::stdout(), "{}", key.public())?)
}
