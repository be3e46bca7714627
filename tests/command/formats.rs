//! Files as other editors save them.

use std::fs;

use evenbeat::SecretKey;
use evenbeat_runtime::identity::load_allowed;
use evenbeat_runtime::load_schedule;

fn fixture(name: &str) -> std::path::PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "tests/fixtures", name].iter().collect()
}

#[test]
fn schedules_and_keys_read_the_same_however_they_were_saved() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("file");
    let key = SecretKey::generate();
    key.save(&path).unwrap();
    let texts = [path.clone(), fixture("allowed-1"), fixture("schedule-1.toml")];
    let [secret, allowed, schedule] = texts.map(|path| fs::read_to_string(path).unwrap());
    let write = |bytes: &[u8]| fs::write(&path, bytes).map(|()| &path).unwrap();
    let read_all = |save: &dyn Fn(&str) -> Vec<u8>| {
        (
            SecretKey::load(write(&save(&secret)))
                .map(|key| key.public())
                .map_err(|error| error.to_string()),
            load_allowed(write(&save(&allowed))).map_err(|error| error.to_string()),
            load_schedule(write(&save(&schedule))).map_err(|error| error.to_string()),
        )
    };
    let plain = read_all(&|text| text.into());
    assert!(plain.0 == Ok(key.public()) && plain.1.is_ok() && plain.2.is_ok(), "{plain:?}");
    for (from, to) in [("\n", "\r\n"), ("\n", "\r"), ("\n", " \t\n\n  "), (" ", "\u{a0}")] {
        let save = |text: &str| format!("\u{feff}{}", text.trim_end().replace(from, to)).into();
        assert_eq!(read_all(&save), plain, "{to:?}");
    }
    let utf16 =
        |text: &str| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let (secret, allowed, schedule) = read_all(&utf16);
    for error in [secret.unwrap_err(), allowed.unwrap_err(), schedule.unwrap_err()] {
        assert!(error.ends_with("it is UTF-16; save it as UTF-8"), "{error}");
    }
}
