//! Times, sizes and rates as people write them, in files and on the command line.

use std::time::Duration;

use crate::rate::{Rate, Rates};

/// What may follow a rate's prefix, in any case, before any of `PER_SECOND`.
const BITS: [&str; 4] = ["", "b", "bit", "bits"];
const PER_SECOND: [&str; 3] = ["/s", "/sec", "ps"];

/// Text that is not the quantity that was expected.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum UnitError {
    /// From [`parse_duration`].
    #[error("{0:?} is not a time, such as \"250us\" or \"5s\"")]
    NotATime(String),
    /// From [`parse_size`].
    #[error("{0:?} is not a size, such as \"64 KiB\"")]
    NotASize(String),
    /// From [`parse_rates`], as are the rest.
    #[error(
        "{0:?} is not a rate, such as \"100M\", \"2.5 Gb/s\", \"20M/1G\" for up and down, or \"max\""
    )]
    NotARate(String),
    /// A number alone could be meant as bits or as megabits.
    #[error("{0:?} has no unit: write \"{0}M\" for megabits a second, or \"{0}G\" for gigabits")]
    BareRate(String),
    /// It holds the same rate in bits.
    #[error("{0:?} counts bytes, and a rate is in bits a second: write \"{1}\"")]
    RateInBytes(String, Rate),
    /// No session can have it.
    #[error("{0:?} is not from {least} to {most}", least = Rate::LEAST, most = Rate::MOST)]
    RateOutOfRange(String),
}

/// Reads a time such as `250us`, `1.5 ms` or `2h 30m`.
pub fn parse_duration(text: &str) -> Result<Duration, UnitError> {
    // The Greek letter and the micro sign look alike.
    let plain = text.trim().replace(['µ', 'μ'], "u");
    humantime::parse_duration(&plain).map_err(|_| UnitError::NotATime(text.into()))
}

/// Reads a size such as `4096`, `64 KiB` or `1.5GB`.
pub fn parse_size(text: &str) -> Result<u64, UnitError> {
    let size = text.trim().parse::<bytesize::ByteSize>();
    size.map(|size| size.as_u64()).map_err(|_| UnitError::NotASize(text.into()))
}

/// Reads one rate for both directions, such as `100M` or `2.5 Gb/s`, or two, as in `20M/1G`, up first.
pub fn parse_rates(text: &str) -> Result<Rates, UnitError> {
    let starts_number = |rest: &str| rest.trim_start().starts_with(is_of_number);
    match text.match_indices('/').find(|&(at, _)| starts_number(&text[at + 1..])) {
        Some((at, _)) => {
            Ok(Rates { up: parse_rate(&text[..at])?, down: parse_rate(&text[at + 1..])? })
        }
        None => parse_rate(text).map(Rates::both),
    }
}

fn parse_rate(text: &str) -> Result<Rate, UnitError> {
    let text = text.trim();
    let not_a_rate = || UnitError::NotARate(text.into());
    let (number, unit) = text.split_at(text.find(|it| !is_of_number(it)).unwrap_or(text.len()));
    let number: f64 = number.parse().map_err(|_| not_a_rate())?;
    let unit: String = unit.split_whitespace().collect();
    if unit.is_empty() {
        return Err(UnitError::BareRate(text.into()));
    }
    let power = "kmgt".find(|prefix| unit.to_ascii_lowercase().starts_with(prefix));
    let rest = &unit[usize::from(power.is_some())..];
    let power = power.map_or(0, |index| index as i32 + 1);
    let lower = rest.to_ascii_lowercase();
    let name = PER_SECOND.iter().find_map(|it| lower.strip_suffix(it)).unwrap_or(&lower);
    let rate = |base: f64, bits: f64| Rate((number * base.powi(power) * bits).round() as u64);
    match name {
        "ib" if rest.starts_with("iB") => {
            Err(UnitError::RateInBytes(text.into(), rate(1024.0, 8.0)))
        }
        "b" if rest.starts_with('B') => Err(UnitError::RateInBytes(text.into(), rate(1000.0, 8.0))),
        "byte" | "bytes" => Err(UnitError::RateInBytes(text.into(), rate(1000.0, 8.0))),
        _ if !BITS.contains(&name) => Err(not_a_rate()),
        _ => Some(rate(1000.0, 1.0))
            .filter(|&rate| rate == rate.bounded())
            .ok_or_else(|| UnitError::RateOutOfRange(text.into())),
    }
}

fn is_of_number(character: char) -> bool {
    character.is_ascii_digit() || character == '.'
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_reads_however_people_spell_it() {
        let spellings = "100M,100m,0.1G,.1g,100000k,100 Mb/s,100 Mbit/s,100MBit/s,100Mbps,100mbit,\
                         100 Mbits/sec,100M/s, 100\u{a0}Mb / s\r\n,100000000 b/s,100M/100M";
        for text in spellings.split(',') {
            assert_eq!(parse_rates(text), Ok(Rates::both(Rate::megabits(100))), "{text}");
        }
        let two = Rates { up: Rate::megabits(20), down: Rate::megabits(2500) };
        for text in ["20M/2.5G", "20 Mb/s/2.5 Gb/s", "20Mbps / 2500 Mbit/s"] {
            assert_eq!(parse_rates(text), Ok(two), "{text}");
        }
        assert_eq!(parse_rates("64k/400G"), Ok(Rates { up: Rate::LEAST, down: Rate::MOST }));
    }

    #[test]
    fn every_rate_that_is_printed_reads_back() {
        let rates = std::iter::successors(Some(Rate::LEAST), |rate| Some(Rate(rate.0 * 21 / 20)));
        for rate in rates.take_while(|&rate| rate <= Rate::MOST) {
            let read = parse_rates(&rate.to_string()).unwrap().up;
            assert!(read.0.abs_diff(rate.0) <= rate.0 / 200, "{rate:?}");
        }
    }

    #[test]
    fn a_wrong_rate_is_told_its_fix() {
        let error = |text: &str| parse_rates(text).unwrap_err().to_string();
        for (text, words) in [
            ("100", "write \"100M\""),
            ("20/100M", "write \"20M\""),
            ("10 MB/s", "write \"80 Mb/s\""),
            ("1G/1GBps", "write \"8 Gb/s\""),
            ("10 Mbytes/s", "write \"80 Mb/s\""),
            ("10MiB/s", "write \"83.9 Mb/s\""),
            ("63.999k", "not from 64 kb/s to 400 Gb/s"),
            ("1M/400.001G", "not from 64 kb/s"),
            ("0M", "not from 64 kb/s"),
            (&format!("{}G", "9".repeat(400)), "not from 64 kb/s"),
        ] {
            assert!(error(text).contains(words), "{}", error(text));
        }
        for text in ["", "M", "-1G", "1e9", "2,5G", "1.2.3M", "1G/", "/1G", "1G/1G/1G", "1Gé", "1é"]
        {
            assert!(error(text).contains("is not a rate"), "{}", error(text));
        }
    }
}
