//! What the emulated link does to packets, and the words that change it.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use evenbeat_core::rate::Rate;

/// One direction of the link.
#[derive(Clone, Copy, Debug)]
pub struct Conditions {
    pub delay: Duration,
    pub jitter: Duration,
    pub reorder: bool,
    pub loss: f64,
    pub duplicate: f64,
    pub damage: f64,
    pub rate: Option<Rate>,
    pub buffer: Duration,
    pub mtu: usize,
    pub udp: bool,
    pub nat: u8,
}

impl Default for Conditions {
    fn default() -> Self {
        Self {
            delay: Duration::ZERO,
            jitter: Duration::ZERO,
            reorder: false,
            loss: 0.0,
            duplicate: 0.0,
            damage: 0.0,
            rate: None,
            buffer: Duration::from_millis(50),
            mtu: 1500,
            udp: true,
            nat: 0,
        }
    }
}

/// Applies settings, such as `delay=25ms,up.rate=15M`, to the conditions up and down.
pub fn change(both: &mut [Conditions; 2], settings: &str) -> Result<()> {
    for setting in settings.split(',').filter(|setting| !setting.is_empty()) {
        let (chosen, rest) = match setting.split_once('.') {
            Some(("up", rest)) => (&mut both[..1], rest),
            Some(("down", rest)) => (&mut both[1..], rest),
            _ => (&mut both[..], setting),
        };
        let (key, value) =
            rest.split_once('=').with_context(|| format!("`{setting}` has no value"))?;
        for conditions in chosen {
            conditions.set(key, value).with_context(|| format!("in `{setting}`"))?;
        }
    }
    ensure!(both[0].nat == both[1].nat, "`nat` must hold both ways");
    Ok(())
}

impl Conditions {
    fn set(&mut self, key: &str, value: &str) -> Result<()> {
        match key {
            "delay" => self.delay = humantime::parse_duration(value)?,
            "jitter" => self.jitter = humantime::parse_duration(value)?,
            "reorder" => self.reorder = switch(value)?,
            "loss" => self.loss = chance(value)?,
            "duplicate" => self.duplicate = chance(value)?,
            "damage" => self.damage = chance(value)?,
            "rate" => self.rate = rate(value)?,
            "buffer" => self.buffer = humantime::parse_duration(value)?,
            "mtu" => self.mtu = value.parse()?,
            "udp" => self.udp = switch(value)?,
            "nat" => self.nat = value.parse()?,
            _ => bail!("there is no such key"),
        }
        Ok(())
    }
}

fn switch(value: &str) -> Result<bool> {
    ensure!(["on", "off"].contains(&value), "it must be `on` or `off`");
    Ok(value == "on")
}

fn chance(value: &str) -> Result<f64> {
    let percent: f64 = value.strip_suffix('%').context("it must end in %")?.parse()?;
    ensure!((0.0..=100.0).contains(&percent), "it must be from 0% to 100%");
    Ok(percent / 100.0)
}

fn rate(value: &str) -> Result<Option<Rate>> {
    if value == "any" {
        return Ok(None);
    }
    let (number, scale) = [('k', 1e3), ('M', 1e6), ('G', 1e9)]
        .into_iter()
        .find_map(|(unit, scale)| Some((value.strip_suffix(unit)?, scale)))
        .context("it must end in k, M or G")?;
    let bits = number.parse::<f64>()? * scale;
    ensure!(bits >= 1e3, "it must be 1k or more");
    Ok(Some(Rate(bits as u64)))
}
